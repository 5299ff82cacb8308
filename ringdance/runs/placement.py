"""Works out from --out and the resume flags what is read, and where the run is written."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ringdance.config.settings import Invocation, Overrides
from ringdance.data.readers.source import looks_like_data
from ringdance.disk.paths import is_same, real_path, refuse_overlap
from ringdance.disk.staging import Staging
from ringdance.runs.best_model import BestModel
from ringdance.runs.checkpoint_file import Checkpoint, DamagedCheckpoint
from ringdance.runs.checkpoint_layout import check_resumable
from ringdance.runs.folder import RUNS_HOME, RunFolder, StagedRun, to_json
from ringdance.runs.head_files import HeadFiles, remove_unused_folders
from ringdance.runs.history import records_until
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runs.progress import Progress
from ringdance.utils import UserError


def data_behind_resume(typed: Overrides) -> Overrides:
    """Read `--resume PATH` as `PATH --resume` if PATH holds data and no run.

    The parser takes any word after --resume for its path, even where the user meant DATA.
    """
    if not typed.get("resume") or "data" in typed:
        return typed
    path = Path(typed["resume"])
    if os.path.exists(path) and looks_like_data(path) and not _holds_a_run(RunFolder(path)):
        return typed | {"data": typed["resume"], "resume": ""}
    return typed


def _holds_a_run(folder: RunFolder) -> bool:
    """Return whether a run's files are here. A summary.json alone may belong to a data set."""
    return any(file != folder.summary for file in folder.run_files)


class Placement:
    """Decides which checkpoint a command resumes and where it writes its run. Rank 0 alone has one.

    Call its methods in this order. `look` reads and checks. `claim` locks the folder, and gives a
    new run a staging folder for its first files. `publish` is the first to change what the folder
    held. `release` unlocks it. `inputs` are other files that the command reads, and must not
    replace.

    Attributes:
        folder: Where the command writes. If the user named none, `claim` creates one.
        source: The file or folder that is resumed or evaluated, if any.
        origin: The run that `source` belongs to. It is None for a checkpoint outside any run.
        checkpoint: The content of `source`.
        head_files: The open files of its classifier, if that is too large for the checkpoint.
        staged: The staging folder, between `claim` and `publish`.
    """

    def __init__(self, call: Invocation, inputs: Sequence[Path] = ()) -> None:
        self.call = call
        self.folder = RunFolder(Path(call.out)) if call.out else None
        self.source: Path | None = None
        self.origin: RunFolder | None = None
        self.checkpoint: Checkpoint | None = None
        self.head_files: HeadFiles | None = None
        self.staged: StagedRun | None = None
        self._inputs = inputs
        self._best: BestModel | None = None
        self._position: Progress | None = None

    @property
    def in_place(self) -> bool:
        """Whether the command uses the folder of the run that it resumes."""
        return self.folder is not None and self.folder is self.origin

    @property
    def best_top1(self) -> float | None:
        """The top-1 accuracy of the best.pt that a resumed run continues with, or None."""
        return self._best.top1 if self._best else None

    @property
    def progress(self) -> Progress:
        """The resumed checkpoint's position and scores, with the best model that still exists."""
        assert self.checkpoint
        progress = Progress.from_checkpoint(self.checkpoint)
        return progress.with_best(self._best.best) if self._best else progress

    def look(self) -> None:
        """Check the flags against what is on disk, and read the checkpoint to resume, if any."""
        try:
            self._look()
        except OSError as error:
            raise UserError(
                f"{error.filename} cannot be used: {error.strerror}.\n"
                "Check the paths of --out and --resume, and their permissions."
            ) from error

    def _look(self) -> None:
        self._refuse_contradictions()
        self.source = self._find_source()
        if self.source:
            self._find_origin(self.source)
        # Lock before reading, since a job that is still running would save newer checkpoints.
        if self.folder and self.folder.lock_file.exists() and not self.call.evaluate:
            self.folder.lock()
        self._refuse_replacing_inputs()
        self._refuse_occupied()
        if self.source:
            opened = self._read(self.source)
            self.checkpoint, self.head_files = opened.content, opened.head_files
            if not self.call.evaluate:
                self._refuse_unresumable(opened)
                self._position = Progress.from_state_dict(opened.content["progress"])
                self._best = BestModel(opened, self.origin, self.in_place)

    def refuse_inside(self, data_folders: Iterable[Path]) -> None:
        """Raise a `UserError` if --out lies among the images, unless its run is being resumed."""
        if self.folder and not self.in_place:
            refuse_overlap(self.folder.path, data_folders, "Choose an --out outside the data.")

    def claim(self, default_name: str) -> RunFolder:
        """Lock and return the output folder. Without --out, create one from `default_name`."""
        if self.folder is None:
            self.folder = RunFolder.make_new(default_name)
        folder = self.folder
        folder.lock()
        with folder.writing(UserError):
            staging = Staging(folder.path)
            staging.discard()  # A killed job may have left one.
            self._refuse_occupied()  # Again: another job may have come and gone since.
            if not (self.in_place or self.call.evaluate):
                self.staged = StagedRun(staging.begin(), folder)
        return folder

    def carry_over(self) -> None:
        """Copy the records and the best model of a run that is resumed in another folder."""
        if not (self.staged and self._best and self._position):
            return
        self._best.write(self.staged)
        if self.origin:
            # An epoch's last step is logged with its validation, which the new run will repeat.
            is_logged = not self._position.epoch_is_trained
            records = records_until(self.origin, self._position.step, is_logged)
            self.staged.write(self.staged.metrics, b"".join(map(to_json, records)))

    def publish(self) -> None:
        """Take over the folder: a staged run replaces the old one, or a resumed run is reopened."""
        folder = self.folder
        if folder is None:
            return
        with folder.writing():
            if self.staged:
                Staging(folder.path).publish(obsolete=folder.own_files())
                self.staged = None
                remove_unused_folders(folder.path)
            elif self.in_place:
                folder.summary.unlink(missing_ok=True)  # Its status would outlive a crash.
                folder.set_damaged_aside()
                if self._best:
                    self._best.write(folder)
        self._close_files()

    def release(self) -> None:
        """Close all files, discard a staged run that was not published, and unlock the folder."""
        self._close_files()
        if self.folder is None:
            return
        if self.staged:
            self.staged = None
            with contextlib.suppress(OSError):  # The next job in this folder clears it away.
                Staging(self.folder.path).discard()
        self.folder.unlock()

    def _close_files(self) -> None:
        if self.head_files:
            self.head_files.close()
        if self._best:
            self._best.close()

    def _refuse_contradictions(self) -> None:
        call = self.call
        if call.auto_resume and not call.out:
            raise UserError("--auto-resume needs to know the run's folder.\nAdd --out DIR.")
        if call.overwrite and (call.auto_resume or call.resume == ""):
            raise UserError("--overwrite would delete the run to be resumed.\nKeep one flag.")
        if self.folder and os.path.lexists(call.out or "") and not self.folder.path.is_dir():
            kind = "a file" if self.folder.path.exists() else "a link that leads nowhere"
            raise UserError(f"--out {self.folder.path} is {kind}.\nName a folder.")

    def _refuse_replacing_inputs(self) -> None:
        folder = self.folder
        if folder is None or self.in_place or self.call.evaluate:
            return
        replaced = folder.run_files
        if folder.resumable_files and folder.config in replaced:
            replaced.remove(folder.config)  # Repeating a run in its folder writes the same again.
        if folder.resumable_files or folder.best.exists():
            replaced.append(folder.path)  # As in --weights RUN.
        for named in self._inputs:
            if any(is_same(named, file) for file in replaced):
                raise UserError(
                    f"This run reads {named}, and --out {folder.path} would replace it.\n"
                    "Choose another --out."
                )

    def _refuse_occupied(self) -> None:
        if self.folder is None or self.in_place or not self.folder.run_files:
            return
        holds_a_run = _holds_a_run(self.folder)
        # Validating replaces only the summary, which would leave a run with a false one.
        may_overwrite = not (self.call.evaluate and holds_a_run)
        if self.call.overwrite and may_overwrite:
            return
        remedy = "Choose another --out"
        if may_overwrite:
            remedy += ", or replace it with --overwrite"
        if not self.source and self.folder.resumable_files:
            remedy += ", or continue it with --resume"
        found = ", ".join(file.name for file in self.folder.run_files)
        if holds_a_run:
            found = f"a run ({found})"
        raise UserError(f"{self.folder.path} already holds {found}.\n{remedy}.")

    def _find_source(self) -> Path | None:
        call, out = self.call, self.folder
        if call.auto_resume and out and (out.resumable_files or out.best.exists()):
            return out.path
        if call.resume:
            if not Path(call.resume).exists():
                raise UserError(
                    f"--resume {call.resume} does not exist.\nCorrect the path. "
                    "To start a run unless it exists, use --auto-resume --out DIR."
                )
            return Path(call.resume)
        if call.resume is None or call.auto_resume:
            return None
        run = out or RunFolder.newest()  # --resume was given without a path.
        if run:
            return run.path
        raise UserError(
            f"There is nothing to resume: {RUNS_HOME.resolve()} holds no run.\n"
            "Name one with --resume RUN, or start one without --resume."
        )

    def _find_origin(self, source: Path) -> None:
        origin = RunFolder(source.parent if source.is_file() else source)
        if source == origin.path and not origin.resumable_files:
            hint = ""
            if origin.best.exists():
                hint = f" Validate its weights with -e -r {origin.best}."
            raise UserError(
                f"There is nothing to resume: {source} holds no last.pt.\n"
                f"Name another run, or start one without a resume flag.{hint}"
            )
        has_a_runs_name = source in (origin.path, origin.last, origin.previous, origin.best)
        if has_a_runs_name and not self._is_link_into_out(source):
            self.origin = origin
            if self.folder is None or is_same(self.folder.path, origin.path):
                self.folder = origin
        else:
            self._find_origin_of_link(source)

    def _is_link_into_out(self, source: Path) -> bool:
        """As after `ln -s RUN/last.pt .`, where the name alone suggests another run."""
        out = self.folder
        if out is None or is_same(out.path, source.parent):
            return False
        return any(is_same(source, file) for file in (out.last, out.previous, out.best))

    def _find_origin_of_link(self, link: Path) -> None:
        """Find the run whose checkpoint `link` is under another name, such as latest.pt."""
        for run in (self.folder, RunFolder(real_path(link).parent), RunFolder(link.parent)):
            if run is None:
                continue
            for file in (run.last, run.previous, run.best):
                if is_same(link, file):
                    self.origin, self.source = run, file
                    return

    def _read(self, source: Path) -> OpenCheckpoint:
        if self.origin and source in (self.origin.path, self.origin.last):
            return self.origin.open_newest()
        try:
            return open_checkpoint(source)
        except DamagedCheckpoint as damage:
            raise UserError(f"{damage}.\nName a run's folder or a whole file.") from damage

    def _refuse_unresumable(self, opened: OpenCheckpoint) -> None:
        if "optimizer" not in opened.content:
            raise UserError(
                f"{self.source} holds weights alone, and no optimizer state to go on from.\n"
                "Resume the run's folder, or validate this file with --evaluate."
            )
        check_resumable(opened.content, opened.path)

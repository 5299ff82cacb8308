"""What --out and the resume flags mean together: what is read, and where the run is written."""

import shutil
from pathlib import Path

from ringdance.data.source import looks_like_data
from ringdance.training.checkpoint_file import Checkpoint, DamagedCheckpoint, read_checkpoint
from ringdance.training.head_files import folders_named_by
from ringdance.training.run_folder import RUNS_HOME, RunFolder
from ringdance.training.settings import Invocation, Layer
from utils import UserError, atomic_write


def data_behind_resume(typed: Layer) -> Layer:
    """In `--resume data`, the flag has swallowed DATA."""
    path = Path(typed.get("resume") or "")
    is_free = typed.get("resume") and "data" not in typed and path.exists()
    if is_free and not RunFolder(path).run_files and looks_like_data(path):
        return typed | {"data": typed["resume"], "resume": ""}
    return typed


class Placement:
    """`look` reads and checks, `claim` is the first to write, and `release` ends both.

    `checkpoint` came from `source`, which belongs to the run `origin` unless it is a lone file.
    `folder` is where this call writes; if none was named, `claim` makes one.
    """

    def __init__(self, call: Invocation) -> None:
        self.call = call
        self.folder = RunFolder(Path(call.out)) if call.out else None
        self.source: Path | None = None
        self.origin: RunFolder | None = None
        self.checkpoint: Checkpoint | None = None

    @property
    def in_place(self) -> bool:
        return self.folder is not None and self.folder is self.origin

    def look(self) -> None:
        self._refuse_contradictions()
        self.source = self._find_source()
        if self.source:
            self._find_origin(self.source)
        # Before reading, since a live job would go on past what was read.
        if self.folder and self.folder.lock_file.exists() and not self.call.evaluate:
            self.folder.lock()
        self._refuse_occupied()
        if self.source:
            self.checkpoint = self._read(self.source)

    def claim(self, default_name: str) -> RunFolder:
        folder = self.folder = self.folder or RunFolder.make_new(default_name)
        folder.lock()
        self._refuse_occupied()  # Again: another job may have come and gone since.
        with folder.writing(UserError):
            if self.in_place:
                folder.set_damaged_aside()
                folder.summary.unlink(missing_ok=True)  # Its status would outlive a crash.
            elif not self.call.evaluate:
                folder.remove_run()
        return folder

    def carry_over(self) -> None:
        """Give a run that goes on in another folder its records and its best weights."""
        if self.folder and self.origin and not self.in_place:
            with self.folder.writing():
                _copy(self.origin.metrics, self.folder.metrics)
                for head in folders_named_by(self.origin.best) if self.origin.best.exists() else ():
                    shutil.copytree(head, self.folder.path / head.name, dirs_exist_ok=True)
                _copy(self.origin.best, self.folder.best)

    def release(self) -> None:
        if self.folder:
            self.folder.unlock()

    def _refuse_contradictions(self) -> None:
        call = self.call
        if call.auto_resume and not call.out:
            raise UserError("--auto-resume needs to know the run's folder.\nAdd --out DIR.")
        if call.overwrite and (call.auto_resume or call.resume == ""):
            raise UserError("--overwrite would delete the run to be resumed.\nKeep one flag.")
        if self.folder and self.folder.path.exists() and not self.folder.path.is_dir():
            raise UserError(f"--out {self.folder.path} is a file.\nName a folder.")

    def _refuse_occupied(self) -> None:
        if self.folder is None or self.in_place or not self.folder.run_files:
            return
        if self.call.overwrite and not self.call.evaluate:
            return
        found = ", ".join(file.name for file in self.folder.run_files)
        remedy = "Choose another --out"
        if not self.call.evaluate:
            remedy += ", or replace it with --overwrite"
        if not self.source and self.folder.resumable_files:
            remedy += ", or continue it with --resume"
        raise UserError(f"{self.folder.path} already holds a run ({found}).\n{remedy}.")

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
        if run := out or RunFolder.newest():
            return run.path
        raise UserError(
            f"There is nothing to resume: {RUNS_HOME.resolve()} holds no run.\n"
            "Name one with --resume RUN, or start one without --resume."
        )

    def _find_origin(self, source: Path) -> None:
        origin = RunFolder(source.parent if source.is_file() else source)
        if source == origin.path and not origin.resumable_files:
            hint = (
                f" Validate its weights with -e -r {origin.best}." if origin.best.exists() else ""
            )
            raise UserError(
                f"There is nothing to resume: {source} holds no last.pt.\n"
                f"Name another run, or start one without a resume flag.{hint}"
            )
        if source in (origin.path, origin.last, origin.previous, origin.best):
            self.origin = origin
            if self.folder is None or self.folder.path.resolve() == origin.path.resolve():
                self.folder = origin

    def _read(self, source: Path) -> Checkpoint:
        if self.origin and source in (self.origin.path, self.origin.last):
            checkpoint = self.origin.read_newest()
        else:
            try:
                checkpoint = read_checkpoint(source)
            except DamagedCheckpoint as damage:
                raise UserError(f"{damage}.\nName a run's folder or a whole file.") from damage
        if not self.call.evaluate and "optimizer" not in checkpoint:
            raise UserError(
                f"{source} holds weights alone, and no optimizer state to go on from.\n"
                "Resume the run's folder, or validate this file with --evaluate."
            )
        return checkpoint


def _copy(source: Path, target: Path) -> None:
    if source.exists():
        with source.open("rb") as original, atomic_write(target) as copy:
            shutil.copyfileobj(original, copy)

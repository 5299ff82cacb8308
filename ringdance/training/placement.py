"""What --out and the resume flags mean together: what is read, and where the run is written."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ringdance.data.cifar_layouts import looks_like_cifar
from ringdance.training.checkpoint_file import Checkpoint, DamagedCheckpoint, read_checkpoint
from ringdance.training.run_folder import RUNS_HOME, RunFolder
from ringdance.training.settings import Invocation, Layer
from utils import UserError, atomic_write


@dataclass
class Placement:
    """`checkpoint` came from `source`, which lies in the run `origin` unless it is a lone file.

    `folder` is None until `claim` if no folder was named.
    """

    call: Invocation
    folder: RunFolder | None
    checkpoint: Checkpoint | None = None
    source: Path | None = None
    origin: RunFolder | None = None

    @property
    def in_place(self) -> bool:
        return self.folder is not None and self.folder is self.origin

    def refuse_occupied(self) -> None:
        if self.folder is None or self.in_place or not self.folder.run_files:
            return
        if self.call.overwrite and not self.call.evaluate:
            return
        found = ", ".join(file.name for file in self.folder.run_files)
        remedy = "Choose another --out"
        if not self.call.evaluate:
            remedy += ", or replace it with --overwrite"
        if not self.checkpoint and self.folder.resumable_files:
            remedy += ", or continue it with --resume"
        raise UserError(f"{self.folder.path} already holds a run ({found}).\n{remedy}.")

    def claim(self, default_name: str) -> RunFolder:
        """Lock the folder and make it ready. Nothing has been written before this."""
        folder = self.folder = self.folder or RunFolder.make_new(default_name)
        folder.lock()
        self.refuse_occupied()  # Again: another job may have come and gone since.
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
                _copy(self.origin.best, self.folder.best)


def _copy(source: Path, target: Path) -> None:
    if source.exists():
        with source.open("rb") as original, atomic_write(target) as copy:
            shutil.copyfileobj(original, copy)


def data_behind_resume(typed: Layer) -> Layer:
    """In `--resume data`, the flag has swallowed DATA."""
    path = Path(typed.get("resume") or "").expanduser()
    is_free = typed.get("resume") and "data" not in typed and path.exists()
    if is_free and not RunFolder(path).run_files and looks_like_cifar(path):
        return typed | {"data": typed["resume"], "resume": ""}
    return typed


def place(call: Invocation) -> Placement:
    _refuse_contradictions(call)
    out = RunFolder(Path(call.out).expanduser()) if call.out else None
    if out and out.path.exists() and not out.path.is_dir():
        raise UserError(f"--out {out.path} is a file.\nName a folder.")
    source = _find_source(call, out)
    placement = Placement(call, out, source=source)
    if source:
        _open_source(placement, source)
    elif call.evaluate:
        raise UserError("--evaluate has no trained model to validate.\nAdd --resume RUN.")
    if out and out.run_files and not call.evaluate:
        out.lock()  # So that a live run is named as one, and is not offered for overwriting.
    placement.refuse_occupied()
    return placement


def _refuse_contradictions(call: Invocation) -> None:
    if call.auto_resume and not call.out:
        raise UserError("--auto-resume needs to know the run's folder.\nAdd --out DIR.")
    if call.overwrite and (call.auto_resume or call.resume == ""):
        raise UserError("--overwrite would delete the run that is to be resumed.\nKeep one flag.")


def _find_source(call: Invocation, out: RunFolder | None) -> Path | None:
    if call.auto_resume and out and (out.resumable_files or out.best.exists()):
        return out.path
    if call.resume:
        if not Path(call.resume).expanduser().exists():
            raise UserError(
                f"--resume {call.resume} does not exist.\n"
                "Correct the path. To start a run unless it exists, use --auto-resume --out DIR."
            )
        return Path(call.resume).expanduser()
    if call.resume is None or call.auto_resume:
        return None
    if run := out or RunFolder.newest():
        return run.path
    raise UserError(
        f"There is nothing to resume: {RUNS_HOME.resolve()} holds no run.\n"
        "Name one with --resume RUN, or start one without --resume."
    )


def _open_source(placement: Placement, source: Path) -> None:
    call, out = placement.call, placement.folder
    is_run = not source.is_file()
    origin = RunFolder(source if is_run else source.parent)
    if is_run and not origin.resumable_files:
        hint = f" {origin.best} can be validated with --evaluate." if origin.best.exists() else ""
        raise UserError(
            f"There is nothing to resume: {source} holds no last.pt.\n"
            f"Name another run, or start one without a resume flag.{hint}"
        )
    if is_run or source in (origin.last, origin.previous, origin.best):
        placement.origin = origin
        if out is None or out.path.resolve() == origin.path.resolve():
            origin = placement.origin = placement.folder = out or origin
            if not call.evaluate:
                origin.lock()  # Before reading: a live job would go on past what was read.
    try:
        is_newest = is_run or source == origin.last
        placement.checkpoint = origin.read_newest() if is_newest else read_checkpoint(source)
    except DamagedCheckpoint as damage:
        raise UserError(f"{damage}.\nName a run's folder or a whole checkpoint.") from damage
    if not call.evaluate and "optimizer" not in placement.checkpoint:
        raise UserError(
            f"{source} holds weights alone, and no optimizer state to go on from.\n"
            "Resume the run's folder, or validate this file with --evaluate."
        )

"""Decides which model a resumed run keeps as best.pt. Only rank 0 uses it.

Usually that is the run's own best.pt. But the file may be missing or damaged, and if the run
branches from an earlier checkpoint, it may come from steps that the branch never takes. Then the
best validated model among the checkpoints replaces it.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ringdance.disk.paths import set_aside
from ringdance.disk.reading import is_fault_of_system
from ringdance.runs.checkpoint_file import Checkpoint, best_part, write_checkpoint
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import HeadFiles
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.utils import UserError, first_line, warn


@dataclass(frozen=True)
class _Candidate:
    """A validated model. `content` is what best.pt would hold of it."""

    step: int
    top1: float
    content: Checkpoint
    head_files: HeadFiles


class BestModel:
    """Finds the best model of a run that continues from `resumed`, a checkpoint of `origin`.

    Making one only reads files, and warns if the best model is lost. `top1` is the accuracy of the
    model that was found, or None if there is none. `write` puts it into the run's folder.
    """

    def __init__(self, resumed: OpenCheckpoint, origin: RunFolder | None, in_place: bool) -> None:
        self._in_place = in_place
        self._open_files: list[HeadFiles] = []
        self._problem = ""
        self._set_aside_as = ""
        chosen = stored = self._stored_best(resumed, origin)
        recorded_top1 = resumed.content["progress"].get("best_top1")
        if recorded_top1 is not None and (stored is None or stored.top1 < recorded_top1):
            found = [stored, *self._stand_ins(resumed, origin)]
            candidates = [candidate for candidate in found if candidate is not None]
            chosen = max(candidates, key=lambda candidate: candidate.top1, default=None)
        self.top1 = chosen.top1 if chosen else None
        self._warn(chosen, recorded_top1)
        is_already_there = in_place and chosen is stored
        self._to_write = None if is_already_there else chosen

    def write(self, folder: RunFolder) -> None:
        """Save the model as `folder`'s best.pt. An unusable file of that name is renamed first."""
        with folder.writing():
            if self._set_aside_as:
                set_aside(folder.best, self._set_aside_as)
            best = self._to_write
            if best:
                if not self._in_place:
                    best.head_files.copy(best.content.get("head_files", ()), folder.path)
                write_checkpoint(folder.best, best.content)
        self.close()

    def close(self) -> None:
        """Release the weights, and close their files."""
        self._to_write, self._set_aside_as = None, ""
        for files in self._open_files:
            files.close()

    def _stored_best(self, resumed: OpenCheckpoint, origin: RunFolder | None) -> _Candidate | None:
        """Return the origin's best.pt if it is intact and of this run, or else note the problem."""
        if origin is None:
            self._problem = f"{resumed.path} comes without its run's best.pt"
            return None
        if not origin.best.exists():
            self._problem = f"{origin.best} is missing"
            return None
        try:
            opened = self._open(origin.best)
            if _are_of_different_runs(opened, resumed):
                self._reject(f"{origin.best} is from another run", "other")
                return None
            # In its own folder, a later best.pt stays: it is saved before last.pt, so a kill
            # or a damaged last.pt leaves it ahead, and the run will take those steps again.
            if opened.step > resumed.step and not self._in_place:
                self._problem = f"{origin.best} is from step {opened.step}, after this checkpoint"
                return None
            stored = _candidate(opened)
        except UserError as error:
            if is_fault_of_system(error):
                raise
            self._reject(first_line(error), "damaged")
            return None
        if stored is None:
            self._reject(f"{origin.best} holds no validated model", "other")
        else:
            self._problem = f"{origin.best} is not the run's best model"
        return stored

    def _reject(self, problem: str, ending: str) -> None:
        self._problem = problem
        if self._in_place:
            self._set_aside_as = ending
            self._problem += f", and is kept as best.pt.{ending}"

    def _stand_ins(
        self, resumed: OpenCheckpoint, origin: RunFolder | None
    ) -> list[_Candidate | None]:
        """Return the checkpoints that could replace best.pt, the earliest first to win a tie."""
        found = []
        if origin and origin.previous != resumed.path:
            with contextlib.suppress(UserError):
                previous = self._open(origin.previous)
                if previous.step <= resumed.step and not _are_of_different_runs(previous, resumed):
                    found.append(_candidate(previous))
        with contextlib.suppress(UserError):  # Loading its weights will report it.
            found.append(_candidate(resumed))
        return found

    def _open(self, path: Path) -> OpenCheckpoint:
        opened = open_checkpoint(path)
        self._open_files.append(opened.head_files)
        return opened

    def _warn(self, chosen: _Candidate | None, recorded_top1: float | None) -> None:
        is_lost = recorded_top1 is not None and (chosen is None or chosen.top1 < recorded_top1)
        if not (is_lost or self._set_aside_as):
            return
        text = f"{self._problem}."
        if is_lost:
            text += f" The model that scored {recorded_top1:.2f}% is not available."
        if chosen:
            text += f" best.pt is now the model of step {chosen.step}, with {chosen.top1:.2f}%."
        else:
            text += " The next validation will give a new best.pt."
        warn(text)


def _candidate(opened: OpenCheckpoint) -> _Candidate | None:
    """Return a checkpoint's model, or None within an epoch, where its score is out of date."""
    progress = opened.content["progress"]
    if progress["samples_in_epoch"] or not progress.get("val"):
        return None
    content = best_part(opened.content)
    opened.head_files.verify(content.get("head_files", ()))
    return _Candidate(opened.step, progress["val"]["top1"], content, opened.head_files)


def _are_of_different_runs(first: OpenCheckpoint, second: OpenCheckpoint) -> bool:
    """Return whether both checkpoints have a run ID and the IDs differ. Old ones have none."""
    ids = {opened.content.get("run_id") for opened in (first, second)}
    return len(ids - {None}) > 1

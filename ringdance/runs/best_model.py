"""Decides which model a resumed run keeps as best.pt. Only rank 0 uses it.

Usually that is the run's own best.pt. But the file may be missing or damaged, and if the run
branches from an earlier checkpoint, it may come from steps that the branch never takes. Then the
best validated model among the checkpoints replaces it.
"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from ringdance.disk.paths import set_aside
from ringdance.disk.reading import is_fault_of_system
from ringdance.runs.checkpoint_file import Checkpoint, best_part, write_checkpoint
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import HeadFiles
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runs.progress import Progress
from ringdance.runs.scores import Best, Criterion
from ringdance.utils import UserError, first_line, warn


@dataclass(frozen=True)
class _Candidate:
    """A validated model. `content` is what best.pt would hold of it."""

    step: int
    best: Best
    content: Checkpoint
    head_files: HeadFiles


class BestModel:
    """Finds the best model of a run that continues from `resumed`, a checkpoint of `origin`.

    Making one only reads files, and warns if the best model is lost. `best` describes the
    model that was found, or is None if there is none. `write` puts it into the run's folder.
    """

    def __init__(self, resumed: OpenCheckpoint, origin: RunFolder | None, in_place: bool) -> None:
        self._in_place = in_place
        self._open_files: list[HeadFiles] = []
        self._problem = ""
        self._set_aside_as = ""
        chosen = stored = self._stored_best(resumed, origin)
        recorded = Progress.from_checkpoint(resumed.content)
        self._criterion = recorded.best.criterion if recorded.best else Criterion()
        self._recorded_value = recorded.best.value if recorded.best else recorded.best_top1
        if self._falls_short(stored):
            for candidate in filter(None, self._stand_ins(resumed, origin)):
                if not chosen or self._criterion.prefers(candidate.best.val, chosen.best.val):
                    chosen = candidate
        self.best = chosen.best if chosen else None
        if self.best and recorded.best:  # A lost file does not change what --patience has counted.
            improved_epoch = max(self.best.improved_epoch, recorded.best.improved_epoch)
            self.best = replace(self.best, improved_epoch=improved_epoch)
        self._warn(chosen)
        is_already_there = in_place and chosen is stored
        self._to_write = None if is_already_there else chosen

    @property
    def top1(self) -> float | None:
        """The top-1 accuracy of the model that was found, or None if there is none."""
        return self.best.val.top1 if self.best else None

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

    def _falls_short(self, candidate: _Candidate | None) -> bool:
        """Return whether the resumed checkpoint knows of a better model than `candidate`."""
        if self._recorded_value is None:
            return False
        return not candidate or self._criterion.beats(self._recorded_value, candidate.best.value)

    def _warn(self, chosen: _Candidate | None) -> None:
        is_lost = self._falls_short(chosen)
        if not (is_lost or self._set_aside_as):
            return
        text = f"{self._problem}."
        if is_lost and self._recorded_value is not None:
            score = self._criterion.text(self._recorded_value)
            text += f" The model that scored {score} is not available."
        if chosen:
            score = chosen.best.criterion.text(chosen.best.value)
            text += f" best.pt is now the model of step {chosen.step}, with {score}."
        else:
            text += " The next validation will give a new best.pt."
        warn(text)


def _candidate(opened: OpenCheckpoint) -> _Candidate | None:
    """Return a checkpoint's model, or None if it has no score that is up to date."""
    progress = Progress.from_checkpoint(opened.content)
    if not (progress.val and progress.is_validated):
        return None
    content = best_part(opened.content)
    opened.head_files.verify(content.get("head_files", ()))
    best = Best(Criterion(), progress.epoch, progress.val, progress.epoch)
    if progress.best:
        best = replace(progress.best, epoch=progress.epoch, val=progress.val)
    return _Candidate(opened.step, best, content, opened.head_files)


def _are_of_different_runs(first: OpenCheckpoint, second: OpenCheckpoint) -> bool:
    """Return whether both checkpoints have a run ID and the IDs differ. Old ones have none."""
    ids = {opened.content.get("run_id") for opened in (first, second)}
    return len(ids - {None}) > 1

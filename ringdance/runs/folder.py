"""Finds and locks a run's folder, and reads its newest intact checkpoint. Only rank 0 uses it."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ringdance.data.splits import SPLITS_HEADER
from ringdance.disk.paths import set_aside
from ringdance.runs import restarts
from ringdance.runs.checkpoint_file import Checkpoint, DamagedCheckpoint, read_checkpoint
from ringdance.runs.head_files import remove_unused_folders
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runs.records import RunRecords
from ringdance.utils import RunError, UserError, atomic_write, try_lock, warn

RUNS_HOME = Path("checkpoints")


def to_json(value: Any, indent: int | None = None) -> bytes:
    """Encode `value` as JSON and a newline. NaN and infinity, which JSON lacks, become null."""

    def finite(entry: Any) -> Any:
        if isinstance(entry, dict):
            return {key: finite(inner) for key, inner in entry.items()}
        if isinstance(entry, float) and not math.isfinite(entry):
            return None
        return entry

    return f"{json.dumps(finite(value), indent=indent)}\n".encode()


class RunFolder:
    """Names the files of the run in `path`, and locks, reads and writes that folder.

    Making one touches nothing on disk, and the folder need not exist yet.
    """

    is_staged = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last = path / "last.pt"
        self.previous = path / "previous.pt"
        self.best = path / "best.pt"
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.splits = path / "splits.csv"
        self.tensorboard = path / "tensorboard"
        self.lock_file = path / ".lock"
        self._lock: BinaryIO | None = None
        self._last_is_damaged = False

    @classmethod
    def newest(cls) -> "RunFolder | None":
        """Return the run in checkpoints/ that was saved last, or None if there is none."""
        folders = [cls(path) for path in RUNS_HOME.glob("*")]
        runs = [run for run in folders if run.resumable_files]
        return max(runs, key=lambda run: run.resumable_files[0].stat().st_mtime_ns, default=None)

    @classmethod
    def make_new(cls, name: str) -> "RunFolder":
        """Create checkpoints/<name>[-N]. Jobs that start at the same time get different folders."""
        with cls(RUNS_HOME).writing(UserError):
            RUNS_HOME.mkdir(exist_ok=True)
            for number in itertools.count(1):
                suffix = f"-{number}" if number > 1 else ""
                path = RUNS_HOME / f"{name}{suffix}"
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    @property
    def resumable_files(self) -> list[Path]:
        """Those of last.pt and previous.pt that exist, the newer one first."""
        return [file for file in (self.last, self.previous) if file.is_file()]

    @property
    def run_files(self) -> list[Path]:
        """The existing files here that a new run would replace."""
        files = [self.config, self.metrics, self.best, self.previous, self.last]
        if not self._summary_is_of_an_evaluation():
            files.append(self.summary)
        return [file for file in files if file.exists()]

    def _summary_is_of_an_evaluation(self) -> bool:
        """`--evaluate --out` leaves such a summary, and may be repeated in the same folder."""
        if not self.summary.is_file():
            return False
        summary = RunRecords.read(self.path).summary
        return summary.get("status") == "evaluated" and "format_version" in summary

    @contextlib.contextmanager
    def writing(self, failure: type[RunError] = RunError) -> Iterator[None]:
        """Turn an `OSError` from the block into a `failure` that names this folder and a remedy."""
        try:
            yield
        except OSError as error:
            kept = f"{self.resumable_files[0]} is untouched. " if self.resumable_files else ""
            raise failure(
                f"{self.path} cannot be written: {error.strerror or error}.\n"
                f"{kept}Free some space or check the permissions, or choose another --out."
            ) from error

    def lock(self) -> None:
        """Create the folder if necessary, and keep other jobs out of it.

        The lock lasts until `unlock`, or until this process ends.
        """
        if self._lock:
            return
        with self.writing(UserError):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.lock_file.open("ab")
        if not try_lock(lock):
            lock.close()
            raise UserError(
                f"Another job is running in {self.path}.\n"
                "Wait for it to end, or choose another --out."
            )
        self._lock = lock

    def unlock(self) -> None:
        """Let other jobs use the folder again."""
        if self._lock:
            self._lock.close()
            self._lock = None

    def read_newest(self) -> Checkpoint:
        """Read last.pt, or warn and read previous.pt if last.pt is missing or damaged."""
        opened = self.open_newest()
        opened.head_files.close()
        return opened.content

    def open_newest(self) -> OpenCheckpoint:
        """Read the same checkpoint as `read_newest`, and keep its classifier's files open."""
        problem = f"{self.last} is missing"
        try:
            if self.last.exists():
                return open_checkpoint(self.last)
        except DamagedCheckpoint as damage:
            problem = str(damage)
            self._last_is_damaged = True
        try:
            if not self.previous.exists():
                raise DamagedCheckpoint("there is no earlier checkpoint")
            opened = open_checkpoint(self.previous)
        except DamagedCheckpoint as damage:
            raise UserError(
                f"{problem}, and {damage}.\n"
                "Restore it from a copy, or start again with --overwrite and no resume flag."
            ) from damage
        warn(
            f"{problem}. Falling back to {self.previous}, at step {opened.step}: "
            "later steps are lost."
        )
        return opened

    def set_damaged_aside(self) -> None:
        """Rename last.pt if reading it has shown that it is damaged.

        Otherwise the next save would keep it as previous.pt, in place of the intact checkpoint.
        """
        if self._last_is_damaged:
            set_aside(self.last, "damaged")
            self._last_is_damaged = False

    def best_top1(self) -> float | None:
        """Return the validation top-1 accuracy in best.pt, or None if that cannot be read."""
        with contextlib.suppress(UserError):
            return read_checkpoint(self.best)["progress"]["val"]["top1"]
        return None

    def event_files(self) -> list[Path]:
        """Return the run's TensorBoard files, with any that a killed job has left half written."""
        patterns = ("events.out.tfevents.*.ringdance", ".events.out.tfevents.*.ringdance.partial")
        return [file for pattern in patterns for file in self.tensorboard.glob(pattern)]

    def own_files(self) -> list[Path]:
        """Return all files that a run has written here, apart from a large classifier's folders."""
        files = {self.summary, self.path / restarts.FILE_NAME, *self.event_files(), *self.run_files}
        if self._has_own_splits():
            files.add(self.splits)
        return sorted(file for file in files if file.exists())

    def _has_own_splits(self) -> bool:
        """A user's own table may have the same name."""
        if not (self.splits.is_file() and self.run_files):
            return False
        with contextlib.suppress(OSError), self.splits.open("rb") as file:
            return file.read(len(SPLITS_HEADER)) == SPLITS_HEADER
        return False

    def refuse_foreign_splits(self) -> None:
        """Raise `UserError` if writing splits.csv would replace a file that no run has written."""
        if os.path.lexists(self.splits) and not self._has_own_splits():
            raise UserError(
                f"The run would write its splits to {self.splits}, which is another file.\n"
                "Choose another --out, or rename that file."
            )

    def remove_run(self) -> None:
        """Delete the run's own files and no others."""
        for file in self.own_files():
            file.unlink(missing_ok=True)
        remove_unused_folders(self.path)

    def write(self, file: Path, content: bytes) -> None:
        """Replace `file` by `content` atomically."""
        with self.writing(), atomic_write(file) as output:
            output.write(content)


class StagedRun(RunFolder):
    """Holds a new run's first files in a hidden folder of `home`, until all are complete."""

    is_staged = True

    def __init__(self, path: Path, home: RunFolder) -> None:
        super().__init__(path)
        self._home = home

    @contextlib.contextmanager
    def writing(self, failure: type[RunError] = RunError) -> Iterator[None]:
        """Report an `OSError` from the block as the `home` folder does."""
        with self._home.writing(failure):  # Errors name the folder that the user knows.
            yield

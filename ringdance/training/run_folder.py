"""A run's folder: finding it, owning it, and its newest sound checkpoint. Only rank 0 uses it."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ringdance.training.checkpoint_file import Checkpoint, DamagedCheckpoint, read_checkpoint
from ringdance.training.head_files import remove_unused_folders
from utils import RunError, UserError, atomic_write, try_lock, warn

RUNS_HOME = Path("checkpoints")


def to_json(value: Any, indent: int | None = None) -> bytes:
    """One JSON document and a newline. NaN and infinity, which JSON lacks, become null."""

    def finite(entry: Any) -> Any:
        if isinstance(entry, dict):
            return {key: finite(inner) for key, inner in entry.items()}
        return None if isinstance(entry, float) and not math.isfinite(entry) else entry

    return f"{json.dumps(finite(value), indent=indent)}\n".encode()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.previous, self.best = (
            path / f"{n}.pt" for n in ("last", "previous", "best")
        )
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.tensorboard = path / "tensorboard"
        self.lock_file = path / ".lock"
        self._lock: BinaryIO | None = None
        self._last_is_damaged = False

    @classmethod
    def newest(cls) -> "RunFolder | None":
        runs = [run for run in map(cls, RUNS_HOME.glob("*")) if run.resumable_files]
        return max(runs, key=lambda run: run.resumable_files[0].stat().st_mtime_ns, default=None)

    @classmethod
    def make_new(cls, name: str) -> "RunFolder":
        """Makes checkpoints/<name>[-N]. Jobs that start at once get different folders."""
        with cls(RUNS_HOME).writing(UserError):
            RUNS_HOME.mkdir(exist_ok=True)
            for number in itertools.count(1):
                path = RUNS_HOME / (name if number == 1 else f"{name}-{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    @property
    def resumable_files(self) -> list[Path]:
        return [file for file in (self.last, self.previous) if file.is_file()]

    @property
    def run_files(self) -> list[Path]:
        """The files here that a new run would destroy."""
        files = (self.config, self.metrics, self.best, self.previous, self.last)
        return [file for file in files if file.exists()]

    @contextlib.contextmanager
    def writing(self, failure: type[RunError] = RunError) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = f"{self.resumable_files[0]} is untouched. " if self.resumable_files else ""
            raise failure(
                f"{self.path} cannot be written: {error.strerror or error}.\n"
                f"{kept}Free some space or check the permissions, or choose another --out."
            ) from error

    def lock(self) -> None:
        """Make the folder if need be, and keep other jobs out until this process ends."""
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
        if self._lock:
            self._lock.close()
            self._lock = None

    def read_newest(self) -> Checkpoint:
        """last.pt, or with a warning previous.pt."""
        problem = f"{self.last} is missing"
        try:
            if self.last.exists():
                return read_checkpoint(self.last)
        except DamagedCheckpoint as damage:
            problem, self._last_is_damaged = str(damage), True
        try:
            if not self.previous.exists():
                raise DamagedCheckpoint("there is no earlier checkpoint")
            checkpoint = read_checkpoint(self.previous)
        except DamagedCheckpoint as damage:
            raise UserError(
                f"{problem}, and {damage}.\n"
                "Restore it from a copy, or start again with --overwrite and no resume flag."
            ) from damage
        step = checkpoint["progress"]["step"]
        warn(f"{problem}. Falling back to {self.previous}, at step {step}: later steps are lost.")
        return checkpoint

    def set_damaged_aside(self) -> None:
        """Otherwise the next save would keep the damaged file in place of the sound one."""
        if self._last_is_damaged:
            self.last.replace(self.path / "last.pt.damaged")

    def best_top1(self) -> float | None:
        with contextlib.suppress(UserError):
            return read_checkpoint(self.best)["progress"]["val"]["top1"]
        return None

    def event_files(self) -> list[Path]:
        return list(self.tensorboard.glob("events.out.tfevents.*.ringdance"))

    def remove_run(self) -> None:
        """Delete the run's own files and no others."""
        for file in (self.summary, *self.event_files(), *self.run_files):
            file.unlink(missing_ok=True)
        remove_unused_folders(self.path)

    def write(self, file: Path, content: bytes) -> None:
        with self.writing(), atomic_write(file) as output:
            output.write(content)

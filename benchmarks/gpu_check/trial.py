"""What a check is given, and what it returns."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch

from benchmarks.gpu_check.pictures import write_coloured_classes
from parallel import Group
from ringdance.config.flags import parse_flags
from ringdance.config.settings import Overrides
from ringdance.data import uploads
from ringdance.runtime.failures import AgreedFailure
from ringdance.training.guards import device_guard
from ringdance.training.run import run
from utils import RunError, say

T = TypeVar("T")


@dataclass
class Finding:
    """`detail` is one sentence for the table, and `values` are its figures."""

    ok: bool
    detail: str
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """All ranks call each method. The working folder is the check's own.

    `device` is cuda, or cpu in a rehearsal. `shared` is a folder for all checks of the part.
    """

    group: Group
    device: str
    log: Path
    shared: Path

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    def choose(self, on_gpu: T, in_rehearsal: T) -> T:
        return in_rehearsal if self.is_rehearsal else on_gpu

    def shares_gpu(self, ranks: int) -> bool:
        return not self.is_rehearsal and torch.cuda.device_count() < ranks

    def output(self) -> str:
        """What this rank has printed during the check."""
        return self.log.read_text(errors="replace")

    def photographs(self) -> str:
        """Returns the trainer's argument for 96 training and 15 validation JPEGs of 3 classes."""
        folder = self.shared / "photographs"
        if self.group.rank == 0 and not folder.exists():
            write_coloured_classes(folder)
        self.group.barrier()
        return shlex.quote(str(folder))

    @contextlib.contextmanager
    def fast_paths(self) -> Iterator[None]:
        """In a rehearsal, the CPU takes the paths of a GPU within this block."""
        devices = {self.device}
        with (
            mock.patch.object(device_guard, "DEVICES", devices),
            mock.patch.object(uploads, "DEVICES", devices),
        ):
            yield

    def flags(self, text: str, device: str | None = None) -> Overrides:
        # --share-gpu changes nothing where each rank has a GPU of its own.
        common = f"--device {device or self.device} --share-gpu --cpu-kernels off --progress lines"
        say(f"$ {text} {common}")
        return parse_flags(shlex.split(f"{text} {common}"))

    def train(self, flags: str) -> None:
        """Runs the trainer on the device that is being checked."""
        with self.fast_paths():
            self._train(self.flags(flags))

    def train_on_cpu(self, flags: str) -> None:
        """Runs the trainer on CPUs, in the plain way."""
        self._train(self.flags(flags, "cpu"))

    def _train(self, flags: Overrides) -> None:
        if run(flags, self.group) != 0:
            raise AgreedFailure(RunError("A signal or a time limit interrupted the run."))
        self.group.barrier()  # Any rank may now read the run's files.


def read_summary(run_folder: str) -> dict[str, Any]:
    return json.loads(Path(run_folder, "summary.json").read_text())


def read_weights(run_folder: str) -> dict[str, torch.Tensor]:
    return torch.load(Path(run_folder, "last.pt"), weights_only=True)["model"]

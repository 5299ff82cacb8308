"""Training metrics and times: summed on each rank, reduced when logged, written by rank 0."""

import functools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringdance.config.settings import Settings
from ringdance.data import uploads
from ringdance.data.batches import Batch
from ringdance.optim.schedule import learning_rate
from ringdance.parallel import Group
from ringdance.runs.console import Console
from ringdance.runs.history import History, Record
from ringdance.runs.progress import Progress
from ringdance.runtime.deferred_sums import DeferredSums, without_waiting
from ringdance.runtime.late_read import LateRead
from ringdance.training.step import StepOutcome


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


@dataclass(frozen=True)
class MetricSums:
    """Sums over some steps. `scored` leaves out the `samples` of skipped steps."""

    loss: float = 0
    correct: float = 0
    scored: float = 0
    samples: float = 0
    seconds: float = 0
    wait_seconds: float = 0
    correct5: float = 0

    def __add__(self, other: "MetricSums") -> "MetricSums":
        return MetricSums(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def training(self) -> Record:
        return {
            "loss": _ratio(self.loss, self.scored),
            "top1": _ratio(100 * self.correct, self.scored),
            "top5": _ratio(100 * self.correct5, self.scored),
        }

    def speed(self) -> Record:
        return {
            "images_per_second": _ratio(self.samples, self.seconds),
            "data_wait_fraction": _ratio(self.wait_seconds, self.seconds),
        }


class _Share(NamedTuple):
    """One rank's part of a `MetricSums`. The `sums` of its `StepOutcome`s are on their way."""

    sums: LateRead
    samples: int
    seconds: float
    wait_seconds: float

    def fields(self) -> Tensor:
        loss, correct, scored, correct5 = self.sums.result().tolist()
        fields = [loss, correct, scored, self.samples, self.seconds, self.wait_seconds, correct5]
        return torch.tensor(fields, dtype=torch.float64)


class TrainMetrics:
    """All ranks call each method. Only rank 0 has a `history` and a `console`.

    A GPU's sums are read a step late, and the ranks' total a step after that, so that the GPU has
    work meanwhile. A record still holds just the steps up to its own.
    """

    def __init__(
        self, settings: Settings, group: Group, device: torch.device, lead_steps: int = 0
    ) -> None:
        self.history: History | None = None
        self.console: Console | None = None
        self._settings, self._group = settings, group
        self._reads_late = device.type in uploads.DEVICES
        if self._reads_late:
            lead_steps = without_waiting(group, lead_steps)
        self._unread: tuple[Progress, float, _Share] | None = None
        self._late_sums = DeferredSums(group, "report", lead_steps)
        # Since the last record, in this epoch, and in the whole run.
        self._tallies = {"record": MetricSums(), "epoch": MetricSums(), "run": MetricSums()}
        self._own_sums = torch.zeros(4, dtype=torch.float64, device=device)
        self._samples, self._seconds, self._wait_seconds = 0, 0.0, 0.0
        self._step_began = 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        self._step_began = asked = time.perf_counter()
        for batch in batches:
            self._wait_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def step(self, progress: Progress, rate: float, outcome: StepOutcome) -> None:
        now = time.perf_counter()
        self._seconds += now - self._step_began
        self._step_began = now
        self._samples += progress.global_batch_size
        self._own_sums += outcome.sums
        if self.console:
            self.console.advance(progress)
            if outcome.skipped and self._settings.precision != "fp16":  # There it is routine.
                step = progress.step - outcome.steps_late
                self.console.warn(f"Step {step} is skipped: its gradient is NaN or infinite.")
        self._start_sum(progress.step)
        # An epoch's last step gets the epoch's record, so that no step has two.
        is_due = progress.step == 1 or progress.step % self._settings.log_every == 0
        if is_due and not progress.epoch_is_trained:
            self._unread = progress, rate, self._take_own_share()
            if not self._reads_late:
                self._start_sum(progress.step)
        self._late_sums.advance(progress.step)

    def finish_steps(self) -> None:
        """Waits for the steps that a GPU still has to do, so that their time is counted."""
        if self._reads_late:
            LateRead(self._own_sums).result()
            now = time.perf_counter()
            self._seconds += now - self._step_began
            self._step_began = now

    def _start_sum(self, step: int) -> None:
        """Begins to add up the ranks' shares of the record that was due last, if there is one."""
        if self._unread:
            progress, rate, share = self._unread
            self._unread = None
            then = functools.partial(self._log_step, progress, rate)
            self._late_sums.add(step, share.fields(), then)

    def _log_step(self, progress: Progress, rate: float, sums: Tensor) -> None:
        self._count(sums)
        record = self._record("step", progress, rate, self._take("record"))
        if self.history and self.console:
            self.history.add(record)
            self.console.step(progress, record)

    def epoch(self, progress: Progress, distance: float | None = None) -> None:
        """`distance` is that of the ranks' weights from their mean, if they differ."""
        assert progress.val is not None
        self._reduce()
        # Not remembered from the last step, which may have been taken before a resume.
        steps = progress.steps_per_epoch
        rate = learning_rate(self._settings, progress.epoch - 1 + (steps - 1) / steps)
        record = self._record("epoch", progress, rate, self._take("epoch"))
        record["val"] = asdict(progress.val)
        if progress.val_tta:
            record["val_tta"] = asdict(progress.val_tta)
        if distance is not None:
            record["consensus_distance"] = distance
        self._tallies["record"] = MetricSums()
        if self.history and self.console:
            self.history.add(record)
            self.console.epoch(progress, record)

    def _record(self, kind: str, progress: Progress, rate: float, tally: MetricSums) -> Record:
        position = {"kind": kind, "step": progress.step, "epoch": progress.epochs_done}
        return position | {"lr": rate, "train": tally.training()} | tally.speed()

    def _take(self, span: str) -> MetricSums:
        tally, self._tallies[span] = self._tallies[span], MetricSums()
        return tally

    def _reduce(self) -> None:
        self._late_sums.flush()
        if self._unread:
            self._start_sum(self._unread[0].step)
            self._late_sums.flush()
        self._count(self._group.sum_(self._take_own_share().fields()))

    def _take_own_share(self) -> _Share:
        """The ranks' shares add up to the fields of a `MetricSums`."""
        samples = self._samples if self._group.rank == 0 else 0
        times = [seconds / self._group.size for seconds in (self._seconds, self._wait_seconds)]
        share = _Share(LateRead(self._own_sums), samples, *times)
        self._own_sums.zero_()
        self._samples, self._seconds, self._wait_seconds = 0, 0.0, 0.0
        return share

    def _count(self, sums: Tensor) -> None:
        new = MetricSums(*sums.tolist())
        self._tallies = {span: tally + new for span, tally in self._tallies.items()}

    @property
    def whole_run(self) -> MetricSums:
        """As of the latest record or checkpoint."""
        return self._tallies["run"]

    def state_dict(self) -> dict[str, Any]:
        self._reduce()
        return {span: asdict(tally) for span, tally in self._tallies.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Earlier releases did not count the best five, so the sums that they began have no top-5.
        self._tallies = {
            span: MetricSums(**{"correct5": math.nan if sums["scored"] else 0} | sums)
            for span, sums in state.items()
        }

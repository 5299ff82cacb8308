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
from ringdance.runs.history import Record
from ringdance.runs.loggers import Loggers
from ringdance.runs.progress import Progress
from ringdance.runtime.deferred_sums import DeferredSums, without_waiting
from ringdance.runtime.late_read import LateRead
from ringdance.training.step import StepOutcome


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


@dataclass(frozen=True)
class MetricSums:
    """Sums over some steps. `scored` leaves out the `samples` of skipped steps.

    `gradient_norm` counts each step's norm once for every scored sample.
    """

    loss: float = 0
    correct: float = 0
    scored: float = 0
    samples: float = 0
    seconds: float = 0
    wait_seconds: float = 0
    correct5: float = 0
    gradient_norm: float = 0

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
        loss, correct, scored, correct5, norm = self.sums.result().tolist()
        times = [self.seconds, self.wait_seconds]
        fields = [loss, correct, scored, self.samples, *times, correct5, norm]
        return torch.tensor(fields, dtype=torch.float64)


class _Due(NamedTuple):
    """A record of some steps, which waits for the sum of the ranks' shares."""

    progress: Progress
    lr: float
    share: _Share
    logged: Record


class TrainMetrics:
    """Sums the steps' outcomes into records for the `loggers`. All ranks call each method.

    A GPU's sums are read a step late, and the ranks' total a step after that, so that the GPU has
    work meanwhile. A record still holds just the steps up to its own.
    """

    def __init__(
        self,
        settings: Settings,
        group: Group,
        device: torch.device,
        lead_steps: int = 0,
        loggers: Loggers | None = None,
    ) -> None:
        self.loggers = loggers or Loggers()
        self.logged: dict[str, float] = {}
        """What callbacks have logged for the next record."""
        self._settings, self._group = settings, group
        self._reads_late = device.type in uploads.DEVICES
        if self._reads_late:
            lead_steps = without_waiting(group, lead_steps)
        self._unread: _Due | None = None
        self._late_sums = DeferredSums(group, "report", lead_steps)
        # Since the last record, in this epoch, and in the whole run.
        self._tallies = {"record": MetricSums(), "epoch": MetricSums(), "run": MetricSums()}
        self._own_sums = torch.zeros(5, dtype=torch.float64, device=device)
        self._samples, self._seconds, self._wait_seconds = 0, 0.0, 0.0
        self._step_began = 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Give the same batches, and count the time spent waiting for them."""
        self._step_began = asked = time.perf_counter()
        for batch in batches:
            self._wait_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def step(self, progress: Progress, rate: float, outcome: StepOutcome) -> None:
        """Count one step, and log a record if one is due."""
        now = time.perf_counter()
        self._seconds += now - self._step_began
        self._step_began = now
        self._samples += progress.global_batch_size
        # A skipped step has no scored samples, and a norm that is not finite.
        weighted_norm = (outcome.sums[2:3] * outcome.gradient_norm).nan_to_num_()
        self._own_sums += torch.cat([outcome.sums, weighted_norm])
        self.loggers.advance(progress)
        if outcome.skipped and self._settings.precision != "fp16":  # There it is routine.
            step = progress.step - outcome.steps_late
            self.loggers.warn(f"Step {step} is skipped: its gradient is NaN or infinite.")
        self._start_sum(progress.step)
        # An epoch's last step gets the epoch's record, so that no step has two.
        is_due = progress.step == 1 or progress.step % self._settings.log_every == 0
        if is_due and not progress.epoch_is_trained:
            self._unread = _Due(progress, rate, self._take_own_share(), self._take_logged())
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
            due, self._unread = self._unread, None
            self._late_sums.add(step, due.share.fields(), functools.partial(self._log_step, due))

    def _log_step(self, due: _Due, sums: Tensor) -> None:
        self._count(sums)
        record = self._record("step", due.progress, due.lr, self._take("record"))
        self.loggers.log_step(due.progress, record | due.logged)

    def end_epoch(self, progress: Progress, distance: float | None = None) -> Record:
        """Return the record of the epoch that has just been validated.

        `distance` is that of the ranks' weights from their mean, if they differ.
        """
        assert progress.val is not None
        self._reduce()
        # Not remembered from the last step, which may have been taken before a resume.
        steps = progress.steps_per_epoch
        rate = learning_rate(self._settings, progress.epoch - 1 + (steps - 1) / steps)
        record = self._record("epoch", progress, rate, self._take("epoch"))
        record["val"] = progress.val.as_dict()
        if progress.val_tta:
            record["val_tta"] = progress.val_tta.as_dict()
        if distance is not None:
            record["consensus_distance"] = distance
        self._tallies["record"] = MetricSums()
        return record

    def log_epoch(self, progress: Progress, record: Record) -> None:
        """Log the record from `end_epoch`, with what callbacks have added since."""
        self.loggers.log_epoch(progress, record | self._take_logged())

    def _record(self, kind: str, progress: Progress, rate: float, tally: MetricSums) -> Record:
        position = {"kind": kind, "step": progress.step, "epoch": progress.epochs_done}
        norm = _ratio(tally.gradient_norm, tally.scored)
        return position | {"lr": rate, "train": tally.training(), "grad_norm": norm} | tally.speed()

    def _take_logged(self) -> Record:
        logged, self.logged = self.logged, {}
        return {"logged": logged} if logged else {}

    def _take(self, span: str) -> MetricSums:
        tally, self._tallies[span] = self._tallies[span], MetricSums()
        return tally

    def _reduce(self) -> None:
        self._late_sums.flush()
        if self._unread:
            self._start_sum(self._unread.progress.step)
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
        """Return the sums of all ranks so far."""
        self._reduce()
        return {span: asdict(tally) for span, tally in self._tallies.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from stored sums."""
        for span, sums in state.items():
            # Sums that an earlier release began lack these two, which therefore stay unknown.
            missing = math.nan if sums["scored"] else 0
            defaults = {"correct5": missing, "gradient_norm": missing}
            self._tallies[span] = MetricSums(**defaults | sums)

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


def _validation_entries(progress: Progress) -> Record:
    assert progress.val is not None
    entries: Record = {"val": progress.val.as_dict()}
    if progress.val.of_users:
        entries["own_metrics"] = list(progress.val.of_users)
    if progress.val_tta:
        entries["val_tta"] = progress.val_tta.as_dict()
    return entries


@dataclass(frozen=True)
class MetricSums:
    """Holds the sums of the training metrics and times over some steps.

    `samples` counts all images, and `scored` leaves out those of skipped steps. `gradient_norm`
    counts each step's norm once for every scored image.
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
        """Return the mean training loss, and the top-1 and top-5 accuracy in percent."""
        return {
            "loss": _ratio(self.loss, self.scored),
            "top1": _ratio(100 * self.correct, self.scored),
            "top5": _ratio(100 * self.correct5, self.scored),
        }

    def speed(self) -> Record:
        """Return the images per second, and the fraction of the time spent waiting for data."""
        return {
            "images_per_second": _ratio(self.samples, self.seconds),
            "data_wait_fraction": _ratio(self.wait_seconds, self.seconds),
        }


class _RankSums(NamedTuple):
    """Holds one rank's part of a `MetricSums`. `sums` may still be on their way from the GPU."""

    sums: LateRead
    samples: int
    seconds: float
    wait_seconds: float

    def fields(self) -> Tensor:
        """Return the values as one tensor, in the order of the fields of `MetricSums`."""
        loss, correct, scored, correct5, norm = self.sums.result().tolist()
        times = [self.seconds, self.wait_seconds]
        fields = [loss, correct, scored, self.samples, *times, correct5, norm]
        return torch.tensor(fields, dtype=torch.float64)


class _PendingRecord(NamedTuple):
    """Holds a log record that is waiting for the sum over the ranks."""

    progress: Progress
    lr: float
    own: _RankSums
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
        self._pending: _PendingRecord | None = None
        self._deferred_sums = DeferredSums(group, "report", lead_steps)
        # Since the last record, in this epoch, and in the whole run.
        self._sums_by_span = {"record": MetricSums(), "epoch": MetricSums(), "run": MetricSums()}
        self._own_sums = torch.zeros(5, dtype=torch.float64, device=device)
        self._samples, self._seconds, self._wait_seconds = 0, 0.0, 0.0
        self._step_began = 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the same batches, and measure the time spent waiting for them."""
        self._step_began = asked = time.perf_counter()
        for batch in batches:
            self._wait_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def restart_clock(self, began: float) -> None:
        """Time the next step from `began`, on `time.perf_counter`, if no batch comes before it."""
        self._step_began = began

    def step(self, progress: Progress, rate: float, outcome: StepOutcome) -> None:
        """Count one step, whose learning rate was `rate`, and log a record if one is due."""
        now = time.perf_counter()
        self._seconds += now - self._step_began
        self._step_began = now
        self._samples += progress.global_batch_size
        # A skipped step has no scored samples, and a norm that is not finite.
        scored = outcome.sums[2:3]
        weighted_norm = (scored * outcome.gradient_norm).nan_to_num_()
        self._own_sums += torch.cat([outcome.sums, weighted_norm])
        self.loggers.advance(progress)
        if outcome.skipped and self._settings.precision != "fp16":  # Loss scaling skips often.
            step = progress.step - outcome.steps_late
            self.loggers.warn(f"Step {step} is skipped: its gradient is NaN or infinite.")
        self._start_sum(progress.step)
        # An epoch's last step gets the epoch's record, so that no step has two.
        is_due = progress.step == 1 or progress.step % self._settings.log_every == 0
        if is_due and not progress.epoch_is_trained:
            self._pending = _PendingRecord(
                progress, rate, self._take_own_sums(), self._take_logged()
            )
            if not self._reads_late:
                self._start_sum(progress.step)
        self._deferred_sums.advance(progress.step)

    def finish_steps(self) -> None:
        """Wait for the steps that are still queued on a GPU, so that their time is counted."""
        if self._reads_late:
            LateRead(self._own_sums).result()
            now = time.perf_counter()
            self._seconds += now - self._step_began
            self._step_began = now

    def _start_sum(self, step: int) -> None:
        """Start the sum over the ranks for the pending record, if there is one."""
        if self._pending:
            due = self._pending
            self._pending = None
            self._deferred_sums.add(step, due.own.fields(), functools.partial(self._log_step, due))

    def _log_step(self, due: _PendingRecord, sums: Tensor) -> None:
        self._count(sums)
        record = self._record("step", due.progress, due.lr, self._take("record"))
        self.loggers.log_step(due.progress, record | due.logged)

    def end_epoch(self, progress: Progress, distance: float | None = None) -> Record:
        """Return the record of the epoch that has just been validated.

        `distance` is that of the ranks' weights from their mean, if they differ.
        """
        self._reduce()
        record = self._record("epoch", progress, self._last_lr(progress), self._take("epoch"))
        record |= _validation_entries(progress)
        if distance is not None:
            record["consensus_distance"] = distance
        self._sums_by_span["record"] = MetricSums()
        return record

    def end_unvalidated_epoch(self, progress: Progress) -> Record:
        """Log the epoch's last steps as any others, and return its record, which has no scores."""
        self._reduce()
        lr = self._last_lr(progress)
        last_steps = self._record("step", progress, lr, self._take("record"))
        self.loggers.log_step(progress, last_steps | self._take_logged())
        return self._record("epoch", progress, lr, self._take("epoch"))

    def _last_lr(self, progress: Progress) -> float:
        """Computed again, since an epoch's last step may have come before a resume."""
        steps = progress.steps_per_epoch
        return learning_rate(self._settings, progress.epoch - 1 + (steps - 1) / steps)

    def log_start(self, progress: Progress) -> None:
        """Log the validation of a model that has taken no step yet, as epoch 0."""
        record = self._record("epoch", progress, 0.0, MetricSums())
        self.log_epoch(progress, record | _validation_entries(progress))

    def log_epoch(self, progress: Progress, record: Record) -> None:
        """Log the record from `end_epoch`, with what callbacks have added since."""
        self.loggers.log_epoch(progress, record | self._take_logged())

    def _record(self, kind: str, progress: Progress, lr: float, totals: MetricSums) -> Record:
        return {
            "kind": kind,
            "step": progress.step,
            "epoch": progress.epochs_done,
            "lr": lr,
            "train": totals.training(),
            "grad_norm": _ratio(totals.gradient_norm, totals.scored),
            **totals.speed(),
        }

    def _take_logged(self) -> Record:
        logged = self.logged
        self.logged = {}
        return {"logged": logged} if logged else {}

    def _take(self, span: str) -> MetricSums:
        totals = self._sums_by_span[span]
        self._sums_by_span[span] = MetricSums()
        return totals

    def _reduce(self) -> None:
        """Log the pending records, and add every rank's latest steps to the totals."""
        self._deferred_sums.flush()
        if self._pending:
            self._start_sum(self._pending.progress.step)
            self._deferred_sums.flush()
        self._count(self._group.sum_(self._take_own_sums().fields()))

    def _take_own_sums(self) -> _RankSums:
        """Return this rank's sums and reset them. Those of all ranks add up to a `MetricSums`."""
        # Every rank counts the global batch, so only one may contribute that count.
        samples = self._samples if self._group.rank == 0 else 0
        # The sum of these is the ranks' mean time.
        seconds = self._seconds / self._group.size
        wait_seconds = self._wait_seconds / self._group.size
        own = _RankSums(LateRead(self._own_sums), samples, seconds, wait_seconds)
        self._own_sums.zero_()
        self._samples, self._seconds, self._wait_seconds = 0, 0.0, 0.0
        return own

    def _count(self, sums: Tensor) -> None:
        new = MetricSums(*sums.tolist())
        self._sums_by_span = {span: totals + new for span, totals in self._sums_by_span.items()}

    @property
    def whole_run(self) -> MetricSums:
        """The sums over the whole run, as of the latest record or checkpoint."""
        return self._sums_by_span["run"]

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of all ranks so far."""
        self._reduce()
        return {span: asdict(totals) for span, totals in self._sums_by_span.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the sums that `state_dict` returned."""
        for span, sums in state.items():
            # Sums that an earlier release began lack these two, which therefore stay unknown.
            missing = math.nan if sums["scored"] else 0
            defaults = {"correct5": missing, "gradient_norm": missing}
            self._sums_by_span[span] = MetricSums(**defaults | sums)

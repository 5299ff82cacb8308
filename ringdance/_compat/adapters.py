"""Calls of an earlier release whose arguments have changed, each passed on to today's code."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ringdance.bench.rank import measure_input, measure_training
from ringdance.config.resolve import Ranks
from ringdance.config.settings import Invocation, Overrides, Settings, Stopping
from ringdance.data.batches import Batches, MicroBatch
from ringdance.data.splits import Data
from ringdance.parallel import Group, ShardedLogits
from ringdance.runs.background_write import BackgroundWrite
from ringdance.runs.folder import RunFolder
from ringdance.runs.placement import Placement
from ringdance.runs.progress import Progress, Stop
from ringdance.runs.records import RunRecords
from ringdance.runtime.stop import StopController
from ringdance.strategies import Setup, Strategy, choose_strategy
from ringdance.strategies.outline import Array, state_outline
from ringdance.training import job as jobs
from ringdance.training.checkpoints import Checkpointer
from ringdance.training.dry_run import estimate_needs
from ringdance.training.guards.device_guard import DeviceGuard, Snapshot
from ringdance.training.guards.overflow import SkipResult, clip_factor
from ringdance.training.loss import TrainingLoss
from ringdance.training.model import broadcast_parameters, build_model, prepare_model
from ringdance.training.output import NoOutput, RunOutput
from ringdance.training.plan import RunPlan, decide_plan
from ringdance.training.step import TrainStep
from ringdance.training.train_metrics import TrainMetrics
from ringdance.training.trainer import Trainer


class _PublishingPlacement:
    """A `Placement` for programs that write straight to the folder, and never `publish`."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def __getattr__(self, name: str) -> Any:
        return getattr(self._placement, name)

    def claim(self, default_name: str) -> RunFolder:
        folder = self._placement.claim(default_name)
        self._placement.carry_over()
        self._placement.publish()
        return folder


@dataclass(frozen=True)
class Job:
    call: Invocation
    stopping: Stopping
    placement: Placement | _PublishingPlacement | None
    start: RunPlan
    batches: Batches
    strategy: TrainStep
    group: Group
    cleanup: ExitStack

    @property
    def settings(self) -> Settings:
        return self.start.settings


@contextlib.contextmanager
def prepared(flags: Overrides, group: Group) -> Iterator[Job]:
    with jobs.open_job(flags, group) as job:
        device = jobs.pin_device(job)
        output = jobs.open_output(job) if group.rank == 0 else NoOutput()
        plan, batches = jobs.plan_run(job, output, _ranks(group, device), device)
        model = build_model(plan, batches, group, device)
        broadcast_parameters(model, group)
        strategy = choose_strategy(plan.settings, job.options, group.size)
        step = jobs.build_step(job, plan, batches, model, strategy)
        placement = (
            _PublishingPlacement(output.placement) if isinstance(output, RunOutput) else None
        )
        yield Job(job.options, job.stopping, placement, plan, batches, step, group, job.cleanup)


def time_training(job: Job, count: int) -> dict[str, Any]:
    return measure_training(_trainer_of(job), count)


def time_input(job: Job, count: int) -> dict[str, Any]:
    return measure_input(_trainer_of(job), count)


def _trainer_of(job: Job) -> Trainer:
    new_job = jobs.Job({}, {}, job.call, job.stopping, job.group, job.cleanup)
    return Trainer(new_job, job.start, job.batches, job.strategy, NoOutput())


def _ranks(group: Group, device: torch.device) -> Ranks:
    return Ranks(group.size, group.adasum_averaged_ranks(device))


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder | None
    start: RunPlan
    batches: Batches
    strategy: TrainStep
    report: TrainMetrics
    group: Group
    writer: BackgroundWrite = field(default_factory=BackgroundWrite)

    def restore(self) -> None:
        self._checkpointer().restore()

    def save(self, progress: Progress, in_background: bool = False) -> None:
        self._checkpointer().save(progress, in_background)

    def _output(self) -> NoOutput:
        output = NoOutput()
        output.folder, output.writer = self.folder, self.writer
        return output

    def _checkpointer(self) -> Checkpointer:
        parts, output = {"report": self.report}, self._output()
        return Checkpointer(self.start, self.batches, self.strategy, parts, self.group, output)


def train(
    progress: Progress,
    stop: Stop,
    settings: Settings,
    batches: Batches,
    strategy: TrainStep,
    report: TrainMetrics,
    checkpoints: Checkpoints,
    group: Group,
    alarms: StopController | None = None,
) -> Progress:
    job = jobs.Job({}, {}, Invocation(), Stopping(), group, ExitStack())
    trainer = Trainer(job, checkpoints.start, batches, strategy, checkpoints._output())
    trainer.progress, trainer.goal, trainer.settings, trainer.log = progress, stop, settings, report
    trainer.stop = alarms or trainer.stop
    trainer.checkpointer = checkpoints  # type: ignore[assignment]
    return trainer.fit()


def decide_start(
    typed: Overrides, placement: Placement, group: Group, device: torch.device
) -> tuple[RunPlan, Data]:
    return decide_plan(typed, placement, _ranks(group, device), group, device)


def build_network(
    start: RunPlan, batches: Batches, group: Group, device: torch.device, will_train: bool
) -> nn.Module:
    plan = replace(start, will_train=will_train)
    model = build_model(plan, batches, group, device)
    broadcast_parameters(model, group)
    prepare_model(model, plan, batches, group)
    return model


def estimate_lines(job: Job) -> str:
    return estimate_needs(job.start, job.batches, job.strategy, job.group)


def loss_and_sums(
    output: Tensor | ShardedLogits, one_pass: MicroBatch, smoothing: float
) -> tuple[Tensor, Tensor]:
    return TrainingLoss(label_smoothing=smoothing)(output, one_pass)


def outline_of_all(
    state: dict[str, dict[str, Tensor]], group: Group
) -> dict[str, dict[str, Tensor | None]]:
    return {
        name: {key: None if isinstance(entry, Array) else entry for key, entry in entries.items()}
        for name, entries in state_outline(state, group).items()
    }


def differing_settings(runs: Sequence[RunRecords]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = {name: [run.settings.get(name, "") for run in runs] for name in names}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def make_exchange(setup: Setup, call: Invocation) -> Strategy:
    return choose_strategy(setup.settings, call, setup.group.size)(setup)


# These become methods of the class that `self` has.


def finish_gradients(self: Strategy, scale: float) -> float:
    self.finish_reduction(scale)
    return self.gradient_norm()


def update_guarded(
    self: DeviceGuard, scale: float, largest_norm: float, buffers: Snapshot
) -> Tensor:
    norm = self.gradient_norm() / scale
    skipped = self.step_unless_overflow(norm, clip_factor(norm, largest_norm) / scale, norm.clone())
    buffers.restore_if(skipped)
    return skipped


def swap_verdict(
    self: DeviceGuard, skipped: Tensor | None = None, scale: float = 1.0
) -> SkipResult | None:
    return self.read_skip(skipped, scale)


def report_epoch(self: TrainMetrics, progress: Progress, distance: float | None = None) -> None:
    self.log_epoch(progress, self.end_epoch(progress, distance))

"""From the typed flags to a job that is ready to step. All ranks run it, and it writes nothing."""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from ringdance.config.foreign_flags import Launch
from ringdance.config.resolve import Ranks, combine_typed, users_code
from ringdance.config.settings import Invocation, Overrides, Settings, Stopping, pick
from ringdance.data.batches import Batches
from ringdance.kernels import library
from ringdance.parallel import Group
from ringdance.runs.placement import Placement, data_behind_resume
from ringdance.runtime.cpu import keep_freed_memory
from ringdance.runtime.device import take_hardware
from ringdance.runtime.failures import fail_together, from_first_rank
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import wants_kernels
from ringdance.runtime.same_job import refuse_differing_ranks
from ringdance.strategies.transport import warn_of_slow_transport
from ringdance.training.compiling import compile_training
from ringdance.training.conversions import convert_to_kernels
from ringdance.training.input import make_batches, share_data
from ringdance.training.model import broadcast_parameters, build_model, prepare_model
from ringdance.training.plan import RunPlan, decide_plan
from ringdance.training.step import TrainStep


@dataclass(frozen=True)
class Job:
    """Only rank 0 has a `placement`: the other ranks touch no file. `cleanup` ends with the job."""

    call: Invocation
    stopping: Stopping
    placement: Placement | None
    start: RunPlan
    batches: Batches
    strategy: TrainStep
    group: Group
    cleanup: ExitStack

    @property
    def settings(self) -> Settings:
        return self.start.resolved.settings


@contextlib.contextmanager
def prepared(flags: Overrides, group: Group) -> Iterator[Job]:
    """Everything that can be refused has been by the time it yields."""
    refuse_differing_ranks(flags, group)
    typed = from_first_rank(group, lambda: data_behind_resume(combine_typed(flags)))
    call, stopping = Invocation(**pick(typed, Invocation)), Stopping(**pick(typed, Stopping))
    HEARTBEAT.stall_seconds = stopping.stall_timeout
    device = take_hardware(call.device, group, flags.get("launch", Launch()).gpu, call.share_gpu)
    placement = Placement(call, _named_files(flags, typed)) if group.rank == 0 else None
    with ExitStack() as cleanup:
        with fail_together(group):
            cleanup.enter_context(users_code(typed))
        if placement:
            cleanup.callback(placement.release)
        start, batches = _start_and_batches(typed, call, placement, group, device)
        cleanup.callback(batches.close)
        keep_freed_memory()
        strategy = _strategy(start, batches, call, group, device)
        if not call.evaluate:
            warn_of_slow_transport(start.resolved.settings, strategy.strategy, group, device)
        yield Job(call, stopping, placement, start, batches, strategy, group, cleanup)


def _named_files(flags: Overrides, typed: Overrides) -> list[Path]:
    """The inputs that are named beside the data and the resumed run."""
    names = [*flags.get("config", []), typed.get("weights"), typed.get("val_labels")]
    return [Path(name) for name in names if name]


def _start_and_batches(
    typed: Overrides,
    call: Invocation,
    placement: Placement | None,
    group: Group,
    device: torch.device,
) -> tuple[RunPlan, Batches]:
    decided = data = None
    with fail_together(group):
        if placement:
            placement.look()
            decided, data = decide_plan(
                typed,
                placement,
                Ranks(group.size, group.adasum_averaged_ranks(device)),
                group,
                device,
            )
    # With the checkpoint in it, so the optimizer's state reaches every rank bit for bit.
    start: RunPlan = group.broadcast_object(decided and decided.for_all_ranks())
    start = decided or start
    data = share_data(data, start.resolved.settings, call, group)
    return start, make_batches(start, data, call, group, device)


def _strategy(
    start: RunPlan, batches: Batches, call: Invocation, group: Group, device: torch.device
) -> TrainStep:
    settings = start.resolved.settings
    model = build_model(start, batches, group, device)
    broadcast_parameters(model, group)
    prepare_model(model, start, batches, group)
    if wants_kernels(settings, call, device) and not call.dry_run:
        library.while_building = lambda: HEARTBEAT.doing("compiling", patient=True)
        convert_to_kernels(model, settings, call, group, max(batches.plan.pass_sizes))
    strategy = TrainStep(model, settings, group, start.progress.steps_per_epoch, call)
    strategy.is_compiled = compile_training(model, settings, call, group, device)
    return strategy

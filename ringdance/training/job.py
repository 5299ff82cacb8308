"""The steps from the flags to a run that is ready to train. All ranks take each of them.

They check all settings and write nothing. `run.open_trainer` and main_horovod.py show their order.
"""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ringdance.config.foreign_flags import Launch
from ringdance.config.resolve import Ranks, combine_typed, users_code
from ringdance.config.settings import Invocation, Overrides, Stopping, pick
from ringdance.data.batches import Batches
from ringdance.kernels import library
from ringdance.kernels.head import KernelProducts
from ringdance.parallel import Group
from ringdance.runs.networks import users_networks
from ringdance.runs.placement import data_behind_resume
from ringdance.runtime.cpu import keep_freed_memory
from ringdance.runtime.device import take_hardware
from ringdance.runtime.failures import fail_together, from_first_rank
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import wants_kernels
from ringdance.runtime.same_job import refuse_differing_ranks
from ringdance.strategies import Strategy
from ringdance.strategies.transport import warn_of_slow_transport
from ringdance.training.converting.compiling import compile_training
from ringdance.training.converting.conversions import convert_to_kernels
from ringdance.training.input import make_batches, share_data
from ringdance.training.loss import make_loss
from ringdance.training.model import prepare_model, warn_of_idle_settings
from ringdance.training.output import NoOutput, RunOutput
from ringdance.training.plan import RunPlan, decide_plan
from ringdance.training.step import TrainStep
from ringdance.utils import quietly


@dataclass(frozen=True)
class Job:
    """One call of the trainer, on one rank.

    `flags` are as this rank got them, and `typed` are rank 0's, merged with its --config files.
    What is added to `cleanup` is undone when the job ends.
    """

    flags: Overrides
    typed: Overrides
    options: Invocation
    stopping: Stopping
    group: Group
    cleanup: ExitStack

    @property
    def named_files(self) -> list[Path]:
        """The inputs that are named beside the data and the resumed run."""
        typed = map(self.typed.get, ("weights", "val_labels", "labels"))
        names = [*self.flags.get("config", []), *typed]
        return [Path(name) for name in names if name]


@contextlib.contextmanager
def open_job(flags: Overrides, group: Group) -> Iterator[Job]:
    """Give all ranks the same options, and clean up when the block ends."""
    refuse_differing_ranks(flags, group)
    typed = from_first_rank(group, lambda: data_behind_resume(combine_typed(flags)))
    options, stopping = Invocation(**pick(typed, Invocation)), Stopping(**pick(typed, Stopping))
    HEARTBEAT.stall_seconds = stopping.stall_timeout
    with quietly(options.quiet), ExitStack() as cleanup:
        yield Job(flags, typed, options, stopping, group, cleanup)


def pin_device(job: Job) -> torch.device:
    """Give this rank the GPU of its local rank, or its share of the host's cores."""
    own_gpu = job.flags.get("launch", Launch()).gpu
    return take_hardware(job.options.device, job.group, own_gpu, job.options.share_gpu)


def open_output(job: Job) -> RunOutput:
    """Make rank 0's output. It touches no file until the run begins."""
    return job.cleanup.enter_context(RunOutput(job.options, job.named_files))


def plan_run(
    job: Job, output: NoOutput, ranks: Ranks, device: torch.device
) -> tuple[RunPlan, Batches]:
    """Read the data, and scale the batch and the learning rate for `ranks`.

    Rank 0 decides, and the other ranks get its plan. Each gets its own batches.
    """
    group = job.group
    with fail_together(group):
        # Only now, so that what a user's module puts on "cuda" lands on this rank's GPU.
        job.cleanup.enter_context(users_code(job.typed))
        job.cleanup.enter_context(users_networks())
    own_plan = shared_plan = data = None
    with fail_together(group):
        if isinstance(output, RunOutput):
            output.placement.look()
            own_plan, data = decide_plan(job.typed, output.placement, ranks, group, device)
            shared_plan = own_plan.for_all_ranks()
    plan: RunPlan = group.broadcast_object(shared_plan)
    if own_plan:
        plan = own_plan  # It also has the weights to start from.
    data = share_data(data, plan.settings, job.options, group)
    batches = make_batches(plan, data, job.options, group, device)
    job.cleanup.callback(batches.close)
    keep_freed_memory()
    return plan, batches


def build_step(
    job: Job, plan: RunPlan, batches: Batches, model: nn.Module, strategy: type[Strategy]
) -> TrainStep:
    """Give the model its loss, its optimizer, and the `strategy` that reduces its gradients."""
    settings, options, group = plan.settings, job.options, job.group
    device = next(model.parameters()).device
    if not plan.will_train:
        # Validation uses neither, so it must not need a user's code for them.
        unused = {"loss": "cross_entropy", "optimizer": "sgd", "class_balance": "none"}
        settings = settings.model_copy(update=unused)
    prepare_model(model, plan, batches, group)
    if group.rank == 0:
        warn_of_idle_settings(plan, job.typed)
    with fail_together(group):
        loss = make_loss(settings, batches, device)
    uses_kernels = wants_kernels(settings, options, device) and not options.dry_run
    if uses_kernels:
        library.while_building = lambda: HEARTBEAT.doing("compiling", patient=True)
        micro_batch_size, shape = max(batches.plan.pass_sizes), plan.preprocessing.tensor_shape
        convert_to_kernels(model, settings, options, group, micro_batch_size, shape)
    step = TrainStep(model, settings, group, plan.progress.steps_per_epoch, options, loss, strategy)
    if step.head and uses_kernels:
        step.head.products = KernelProducts()
    step.is_compiled = compile_training(model, settings, options, group, device)
    if plan.will_train:
        warn_of_slow_transport(settings, step.strategy, group, device)
    return step

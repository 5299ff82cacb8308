"""One call of the trainer, from the typed flags to summary.json. All ranks run it."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from parallel import Group
from ringdance.data.batches import Batches
from ringdance.kernels.layers import use_kernels
from ringdance.training import loop
from ringdance.training.broken_images import BrokenImages
from ringdance.training.checkpoints import Checkpoints
from ringdance.training.config_files import format_config
from ringdance.training.console import Console, wants_bar
from ringdance.training.cpu import keep_freed_memory
from ringdance.training.device import take_hardware
from ringdance.training.evaluation import evaluate_views
from ringdance.training.failures import from_first_rank, together
from ringdance.training.feeding import make_batches, share_data
from ringdance.training.foreign_flags import Launch
from ringdance.training.history import History
from ringdance.training.lifetime.alarms import Alarms
from ringdance.training.lifetime.pulse import PULSE
from ringdance.training.network import build_network
from ringdance.training.placement import Placement, data_behind_resume
from ringdance.training.precision import wants_kernels
from ringdance.training.progress import Stop
from ringdance.training.report import Report, Tally
from ringdance.training.resolve import combine_typed
from ringdance.training.run_folder import RunFolder, to_json
from ringdance.training.same_job import refuse_differing_ranks
from ringdance.training.settings import Invocation, Layer, Stopping, pick
from ringdance.training.start import Start, decide_start
from ringdance.training.strategy import Strategy
from ringdance.training.summary import closing_line, opening_lines, summarise
from ringdance.training.wandb_log import WandbLog
from utils import say

INTERRUPTED_EXIT_CODE = 75  # EX_TEMPFAIL: try again.


@dataclass(frozen=True)
class _Job:
    """Only rank 0 has a `placement`: the other ranks touch no file."""

    call: Invocation
    placement: Placement | None
    start: Start
    batches: Batches
    strategy: Strategy
    group: Group


def run(flags: Layer, group: Group) -> int:
    """Returns the exit code."""
    refuse_differing_ranks(flags, group)
    typed = from_first_rank(group, lambda: data_behind_resume(combine_typed(flags)))
    call = Invocation(**pick(typed, Invocation))
    stopping = Stopping(**pick(typed, Stopping))
    PULSE.stall_seconds = stopping.stall_timeout
    device = take_hardware(call.device, group, flags.get("launch", Launch()).gpu)
    placement = Placement(call) if group.rank == 0 else None
    with ExitStack() as cleanup:
        if placement:
            cleanup.callback(placement.release)
        job = _prepare(typed, call, placement, group, device, cleanup)
        if call.evaluate:
            _evaluate(job)
            return 0
        return INTERRUPTED_EXIT_CODE if _train(job, stopping, cleanup) == "interrupted" else 0


def _prepare(
    typed: Layer,
    call: Invocation,
    placement: Placement | None,
    group: Group,
    device: torch.device,
    cleanup: ExitStack,
) -> _Job:
    """Everything that can be refused, with nothing written yet."""
    decided = data = None
    with together(group):
        if placement:
            placement.look()
            decided, data = decide_start(typed, placement, group, device)
    # With the checkpoint in it, so the optimizer's state reaches every rank bit for bit.
    start: Start = group.broadcast_object(decided and decided.for_all_ranks())
    start = decided or start
    data = share_data(data, start.resolved.settings, call, group)
    batches = make_batches(start, data, call, group, device)
    cleanup.callback(batches.close)
    keep_freed_memory()
    model = build_network(start, batches, group, device, will_train=not call.evaluate)
    if wants_kernels(call, start.resolved.settings.precision, device):
        use_kernels(model)
    strategy = Strategy(model, start.resolved.settings, group, start.progress.steps_per_epoch, call)
    return _Job(call, placement, start, batches, strategy, group)


def _open(job: _Job) -> RunFolder | None:
    """Claim the folder, and show the run. Only rank 0 gets the folder."""
    folder, settings, placement = None, job.start.resolved.settings, job.placement
    with together(job.group):
        if placement:
            # Validating leaves a run as it is: its summary tells job scripts how training ended.
            if not job.call.evaluate or (placement.folder and not placement.in_place):
                folder = placement.claim(
                    re.sub(r"[:/]", "-", f"{settings.dataset}-{settings.arch}")
                )
            places = (folder.path if folder else None, placement.source)
            say(
                opening_lines(
                    job.start, job.batches, job.strategy, job.group, *places, job.call.evaluate
                )
            )
    return folder


def _evaluate(job: _Job) -> None:
    folder, settings, stored = _open(job), job.start.resolved.settings, job.start.checkpoint or {}
    val, val_tta = evaluate_views(job.strategy, job.batches.val(), job.group, settings.tta)
    progress = replace(job.start.progress, val=val, val_tta=val_tta)
    BrokenImages(job.batches, settings.max_broken, job.group).check()
    with together(job.group):
        if job.placement:
            say(f"evaluated  {progress.scores_line}")
        if folder:
            tally = Tally(**stored.get("report", {}).get("run", {}))
            skipped = stored.get("skipped_steps", 0)
            summary = summarise("evaluated", settings, progress, tally, skipped, job.group.size)
            folder.write(folder.summary, to_json(summary, indent=2))


def _train(job: _Job, stopping: Stopping, cleanup: ExitStack) -> str:
    """Returns the status."""
    settings, group, first = job.start.resolved.settings, job.group, job.start.progress
    PULSE.can_stop = True
    alarms = Alarms(stopping, group, job.strategy.exchange.lead_steps)
    report = Report(settings, group, job.strategy.device, job.strategy.exchange.lead_steps)
    checkpoints = Checkpoints(None, job.start, job.batches, job.strategy, report, group)
    cleanup.callback(checkpoints.writer.wait)  # Before the folder is unlocked.
    checkpoints.restore()  # Before the folder is claimed: it reads files that may be damaged.
    folder = _open(job)
    job.start.release_weights()
    checkpoints = replace(checkpoints, folder=folder)
    # Saving now makes a run resumable from its first moment, and shows a disk that is too small.
    is_new = group.broadcast_object(job.placement and not job.placement.in_place)
    if is_new:
        with alarms.saving():
            checkpoints.save(first)
    wandb = None
    with together(group):
        if job.placement and folder:
            job.placement.carry_over()
            folder.write(folder.config, format_config(settings).encode())
            if settings.wandb != "disabled":
                wandb = WandbLog(settings, folder.path, job.start.run_id)
                cleanup.callback(wandb.close)
            mirror = wandb.add if wandb else None
            report.history = History(folder, first.step, mirror, not first.epoch_is_trained)
            has_loader = job.batches.loader is not None
            report.console = Console(settings.epochs, wants_bar(job.call.progress), has_loader)

    stop = Stop(settings.epochs, settings.desired_acc, job.call.stop_after_steps)
    parts = (job.batches, job.strategy, report, checkpoints, group, alarms)
    try:
        with PULSE.doing("training"):
            progress = loop.train(first, stop, settings, *parts)
    finally:
        if report.console:
            report.console.close()
    if progress is first and job.start.resolved.notes and not is_new:
        checkpoints.save(progress)  # No step was due, but changed settings must still last.

    PULSE.phase = "finishing"
    unfinished = "stopped" if stop.wanted(progress) else "interrupted"
    status = "finished" if stop.finished(progress) else unfinished
    skipped = max(group.allgather_object(job.strategy.skipped_steps))
    with together(group):
        if folder:
            summary = summarise(status, settings, progress, report.whole_run, skipped, group.size)
            folder.write(folder.summary, to_json(summary, indent=2))
            reached = stop.reached_accuracy(progress)
            say(closing_line(summary, reached, first, folder.path, alarms.cause))
    if wandb:
        wandb.finish(summary)
    return status

"""One call of the trainer, from the typed flags to summary.json. All ranks run it."""

from dataclasses import dataclass, replace

import torch

from parallel import Group
from ringdance.data.augment import Augmentation, Preprocessor
from ringdance.data.batches import Batches
from ringdance.data.images import ImageData, broadcast_data
from ringdance.data.order import BatchPlan
from ringdance.training import loop
from ringdance.training.checkpoints import Checkpoints
from ringdance.training.config_files import format_config
from ringdance.training.console import Console, wants_bar
from ringdance.training.cpu import keep_freed_memory
from ringdance.training.device import take_hardware
from ringdance.training.evaluation import evaluate
from ringdance.training.failures import from_first_rank, together
from ringdance.training.history import History
from ringdance.training.network import build_network
from ringdance.training.placement import Placement, data_behind_resume
from ringdance.training.precision import weight_type
from ringdance.training.progress import Stop
from ringdance.training.report import Report, Tally
from ringdance.training.resolve import combine_typed
from ringdance.training.run_folder import RunFolder, to_json
from ringdance.training.settings import Invocation, Layer, pick
from ringdance.training.start import Start, decide_start
from ringdance.training.strategy import Strategy
from ringdance.training.summary import closing_line, opening_lines, summarise
from utils import say


@dataclass(frozen=True)
class _Job:
    """Only rank 0 has a `placement`: the other ranks touch no file."""

    call: Invocation
    placement: Placement | None
    start: Start
    batches: Batches
    strategy: Strategy
    group: Group


def run(flags: Layer, group: Group) -> None:
    typed = from_first_rank(group, lambda: data_behind_resume(combine_typed(flags)))
    call = Invocation(**pick(typed, Invocation))
    placement = Placement(call) if group.rank == 0 else None
    try:
        job = _prepare(typed, call, placement, group)
        if call.evaluate:
            _evaluate(job)
        else:
            _train(job)
    finally:
        if placement:
            placement.release()


def _prepare(typed: Layer, call: Invocation, placement: Placement | None, group: Group) -> _Job:
    """Everything that can be refused, with nothing written yet."""
    device = take_hardware(call.device, group)
    decided = data = None
    with together(group):
        if placement:
            placement.look()
            decided, data = decide_start(typed, placement, group, device)
    # With the checkpoint in it, so the optimizer's state reaches every rank bit for bit.
    start: Start = group.broadcast_object(decided)
    batches = _make_batches(start, broadcast_data(data, group), group, device)
    keep_freed_memory()
    model = build_network(start, batches, group, device, will_train=not call.evaluate)
    strategy = Strategy(model, start.resolved.settings, group)
    return _Job(call, placement, start, batches, strategy, group)


def _make_batches(start: Start, data: ImageData, group: Group, device: torch.device) -> Batches:
    settings = start.resolved.settings
    return Batches(
        data=data.to(device),
        plan=BatchPlan(settings.global_batch_size, settings.batch_size, group.size),
        rank=group.rank,
        seed=settings.seed,
        augmentation=Augmentation(settings.crop_padding, settings.padding_mode, settings.flip),
        preprocess=Preprocessor(start.preprocessing, weight_type(settings.precision), device),
        val_batch_size=settings.val_batch_size,
    )


def _open(job: _Job) -> RunFolder | None:
    """Claim the folder, and show the run. Only rank 0 gets the folder."""
    folder, settings, placement = None, job.start.resolved.settings, job.placement
    with together(job.group):
        if placement:
            # Validating leaves a run as it is: its summary tells job scripts how training ended.
            if not job.call.evaluate or (placement.folder and not placement.in_place):
                folder = placement.claim(f"{settings.dataset}-{settings.arch}")
            places = (folder.path if folder else None, placement.source)
            say(opening_lines(job.start, job.batches, job.strategy, job.group, *places))
    return folder


def _evaluate(job: _Job) -> None:
    folder, settings, stored = _open(job), job.start.resolved.settings, job.start.checkpoint or {}
    progress = replace(job.start.progress, val=evaluate(job.strategy, job.batches.val(), job.group))
    with together(job.group):
        if job.placement:
            say(f"evaluated  {progress.val}")
        if folder:
            tally = Tally(**stored.get("report", {}).get("run", {}))
            skipped = stored.get("skipped_steps", 0)
            summary = summarise("evaluated", settings, progress, tally, skipped, job.group.size)
            folder.write(folder.summary, to_json(summary, indent=2))


def _train(job: _Job) -> None:
    folder, settings, group = _open(job), job.start.resolved.settings, job.group
    report = Report(settings, group, job.strategy.device)
    checkpoints = Checkpoints(folder, job.start, job.batches, job.strategy, report, group)
    checkpoints.restore()
    # Saving now makes a run resumable from its first moment, and shows a disk that is too small.
    is_new = group.broadcast_object(job.placement and not job.placement.in_place)
    if is_new:
        checkpoints.save(job.start.progress)
    with together(group):
        if job.placement and folder:
            job.placement.carry_over()
            folder.write(folder.config, format_config(settings).encode())
            report.history = History(folder, job.start.progress.step)
            report.console = Console(settings.epochs, wants_bar(job.call.progress))

    stop = Stop(settings.epochs, settings.desired_acc, job.call.stop_after_steps)
    parts = (job.batches, job.strategy, report, checkpoints, group)
    try:
        progress = loop.train(job.start.progress, stop, settings, *parts)
    finally:
        if report.console:
            report.console.close()
    if progress is job.start.progress and job.start.resolved.notes and not is_new:
        checkpoints.save(progress)  # No step was due, but changed settings must still last.

    status = "finished" if stop.finished(progress) else "stopped"
    skipped = job.strategy.skipped_steps
    with together(group):
        if folder:
            summary = summarise(status, settings, progress, report.whole_run, skipped, group.size)
            folder.write(folder.summary, to_json(summary, indent=2))
            reached = stop.reached_accuracy(progress)
            say(closing_line(summary, reached, job.start.progress, folder.path))

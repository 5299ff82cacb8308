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
from ringdance.training.device import device_identity, pin_device, refuse_shared_gpus, share_cores
from ringdance.training.evaluation import evaluate
from ringdance.training.failures import from_first_rank, together
from ringdance.training.history import History
from ringdance.training.network import build_network
from ringdance.training.placement import Placement, data_behind_resume, place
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
    device = _take_hardware(call, group)
    placement = first_start = first_data = None
    try:
        with together(group):
            if group.rank == 0:
                placement = place(call)
                first_start, first_data = decide_start(typed, placement, group, device)
        start: Start = group.broadcast_object(first_start)
        batches = _make_batches(start, broadcast_data(first_data, group), group, device)
        keep_freed_memory()
        model = build_network(start, batches, group, device, will_train=not call.evaluate)
        strategy = Strategy(model, start.resolved.settings, group)
        job = _Job(call, placement, start, batches, strategy, group)
        (_evaluate if call.evaluate else _train)(job)
    finally:
        if placement and placement.folder:
            placement.folder.unlock()


def _take_hardware(call: Invocation, group: Group) -> torch.device:
    with together(group):
        device = pin_device(call.device, group)
    identities = group.allgather_object(device_identity(device))
    with together(group):
        refuse_shared_gpus(identities)
    share_cores(group)
    return device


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


def _announce(job: _Job, folder: RunFolder | None) -> None:
    places = {"run": str(folder.path)} if folder else {}
    if job.placement and job.start.checkpoint:
        ranks = len(job.start.checkpoint.get("ranks", ())) or job.group.size
        moved = f", saved on {ranks} rank(s)" if ranks != job.group.size else ""
        places["resumed"] = f"{job.placement.source} at step {job.start.progress.step}{moved}"
    say(opening_lines(job.start, job.batches, job.strategy, job.group, places))


def _evaluate(job: _Job) -> None:
    folder = None
    with together(job.group):
        if job.placement:
            # The run itself stays as it is: its summary tells job scripts how training ended.
            if job.placement.folder and not job.placement.in_place:
                folder = job.placement.claim("evaluation")
            _announce(job, folder)
    progress = replace(job.start.progress, val=evaluate(job.strategy, job.batches.val(), job.group))
    with together(job.group):
        if job.placement:
            say(f"evaluated  {progress.val}")
        if folder:
            stored = job.start.checkpoint or {}
            tally = Tally(**stored.get("report", {}).get("run", {}))
            settings, skipped = job.start.resolved.settings, stored.get("skipped_steps", 0)
            summary = summarise("evaluated", settings, progress, tally, skipped, job.group.size)
            folder.write(folder.summary, to_json(summary, indent=2))


def _train(job: _Job) -> None:
    settings, progress, group = job.start.resolved.settings, job.start.progress, job.group
    folder = None
    with together(group):
        if job.placement:
            folder = job.placement.claim(f"{settings.dataset}-{settings.arch}")
            _announce(job, folder)
    report = Report(settings, group, job.strategy.device)
    checkpoints = Checkpoints(folder, job.start, job.batches, job.strategy, report, group)
    is_new = group.broadcast_object(job.placement and not job.placement.in_place)
    checkpoints.restore()
    # From its first moment a run can be resumed, and a disk too small shows now, not in an hour.
    if is_new or job.start.resolved.notes:
        checkpoints.save(progress)
    with together(group):
        if job.placement and folder:
            job.placement.carry_over()
            folder.write(folder.config, format_config(settings).encode())
            report.history = History(folder, progress.step)
            report.console = Console(settings.epochs, wants_bar(job.call.progress))

    stop = Stop(settings.epochs, settings.desired_acc, job.call.stop_after_steps)
    try:
        progress = loop.train(
            progress, stop, settings, job.batches, job.strategy, report, checkpoints, group
        )
    finally:
        if report.console:
            report.console.close()

    status = "finished" if stop.finished(progress) else "stopped"
    skipped = job.strategy.skipped_steps
    with together(group):
        if folder:
            summary = summarise(status, settings, progress, report.whole_run, skipped, group.size)
            folder.write(folder.summary, to_json(summary, indent=2))
            say(
                closing_line(
                    summary, stop.reached_accuracy(progress), job.start.progress, folder.path
                )
            )

"""One call of the trainer, from the typed flags to summary.json. All ranks run it."""

import re
from dataclasses import replace

from ringdance.config.files import format_config
from ringdance.config.settings import Overrides
from ringdance.parallel import Group
from ringdance.runs.folder import RunFolder, to_json
from ringdance.runs.progress import Stop
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.stop import StopController
from ringdance.training import loop
from ringdance.training.broken_images import BrokenImages
from ringdance.training.checkpoints import Checkpoints
from ringdance.training.dry_run import estimate_lines
from ringdance.training.evaluation import evaluate, ways_to_score
from ringdance.training.preparation import Job, prepared
from ringdance.training.summary import closing_line, opening_lines, summarise
from ringdance.training.takeover import Takeover
from ringdance.training.train_metrics import MetricSums, TrainMetrics
from ringdance.utils import say

INTERRUPTED_EXIT_CODE = 75  # EX_TEMPFAIL: try again.


def run(flags: Overrides, group: Group) -> int:
    """Returns the exit code."""
    with prepared(flags, group) as job:
        if job.call.dry_run:
            _describe(job)
            return 0
        if job.call.evaluate:
            _evaluate(job)
            return 0
        return INTERRUPTED_EXIT_CODE if _train(job) == "interrupted" else 0


def _describe(job: Job) -> None:
    estimates = [] if job.call.evaluate else [estimate_lines(job)]
    if placement := job.placement:
        places = (placement.folder.path if placement.folder else None, placement.source)
        parts = (job.start, job.batches, job.strategy, job.group, *places, job.call.evaluate)
        say("\n".join([format_config(job.settings), opening_lines(*parts), *estimates]))
        say("Nothing was trained or written (--dry-run).")


def _open(job: Job) -> RunFolder | None:
    """Claim the folder, and show the run. Only rank 0 gets the folder."""
    folder, settings, placement = None, job.settings, job.placement
    with fail_together(job.group):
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


def _evaluate(job: Job) -> None:
    folder, settings, stored = _open(job), job.settings, job.start.checkpoint or {}
    ways = ways_to_score(settings.tta)
    val, *with_views = (evaluate(job.strategy, job.batches.val(), job.group, tta) for tta in ways)
    progress = replace(job.start.progress, val=val, val_tta=with_views[0] if with_views else None)
    BrokenImages(job.batches, settings.max_broken, job.group).check()
    with fail_together(job.group):
        if job.placement:
            say(f"evaluated  {progress.scores_line}")
        if folder:
            tally = MetricSums(**stored.get("report", {}).get("run", {}))
            skipped = stored.get("skipped_steps", 0)
            summary = summarise("evaluated", settings, progress, tally, skipped, job.group.size)
            folder.write(folder.summary, to_json(summary, indent=2))


def _train(job: Job) -> str:
    """Returns the status."""
    settings, group, first = job.settings, job.group, job.start.progress
    HEARTBEAT.can_stop = True
    alarms = StopController(job.stopping, group, job.strategy.strategy.lead_steps)
    report = TrainMetrics(settings, group, job.strategy.device, job.strategy.strategy.lead_steps)
    checkpoints = Checkpoints(None, job.start, job.batches, job.strategy, report, group)
    job.cleanup.callback(checkpoints.writer.wait)  # Before the folder is unlocked.
    checkpoints.restore()  # Before the folder is claimed: it reads files that may be damaged.
    folder = _open(job)
    job.start.release_weights()
    checkpoints = replace(checkpoints, folder=folder)
    takeover = Takeover(job, report)
    with alarms.saving():
        takeover.prepare(checkpoints)

    stop = Stop(settings.epochs, settings.desired_acc, job.call.stop_after_steps)
    # With an epoch's steps all taken, the loop validates and saves before its first step.
    if first.epoch_is_trained or not takeover.changes_a_run:
        takeover.complete()
    parts = (job.batches, job.strategy, report, checkpoints, group, alarms)
    try:
        with HEARTBEAT.doing("training"):
            progress = loop.train(first, stop, settings, *parts, takeover.complete)
    finally:
        if report.console:
            report.console.close()
    takeover.complete()  # If no step was due.
    if progress is first and job.start.resolved.notes and not takeover.is_new:
        checkpoints.save(progress)  # No step was due, but changed settings must still last.

    HEARTBEAT.phase = "finishing"
    unfinished = "stopped" if stop.wanted(progress) else "interrupted"
    status = "finished" if stop.finished(progress) else unfinished
    skipped = max(group.allgather_object(job.strategy.skipped_steps))
    with fail_together(group):
        if folder:
            summary = summarise(status, settings, progress, report.whole_run, skipped, group.size)
            folder.write(folder.summary, to_json(summary, indent=2))
            reached = stop.reached_accuracy(progress)
            say(closing_line(summary, reached, first, folder.path, alarms.cause))
    if takeover.wandb:
        takeover.wandb.finish(summary)
    return status

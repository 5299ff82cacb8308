"""One call of the trainer, from the flags to summary.json. All ranks call each function."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringdance.config.files import format_config
from ringdance.config.resolve import Ranks
from ringdance.config.settings import Overrides
from ringdance.parallel import Group, SoloGroup
from ringdance.registry import BY_SETTING
from ringdance.registry.plugins import is_reference
from ringdance.runs.folder import RunFolder, to_json
from ringdance.runs.restarts import read_restarts
from ringdance.runtime.failures import AgreedFailure, fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.launch_reports import Outcome, report
from ringdance.runtime.stop import ASKED_BY_CALLBACK, TIME_LIMIT
from ringdance.strategies import choose_strategy
from ringdance.training.closing import closing_line, evaluation_lines, score_lines
from ringdance.training.dry_run import estimate_needs
from ringdance.training.evaluation import has_ranking_scores
from ringdance.training.job import build_step, open_job, open_output, pin_device, plan_run
from ringdance.training.model import broadcast_parameters, build_model
from ringdance.training.opening import opening_lines
from ringdance.training.output import NoOutput
from ringdance.training.probing import make_trainer
from ringdance.training.summary import entries_of_test, stored_entries_of_test, summarise
from ringdance.training.train_metrics import MetricSums
from ringdance.training.trainer import Trainer
from ringdance.utils import UserError, warn

INTERRUPTED_EXIT_CODE = 75  # EX_TEMPFAIL: try again.


@dataclass(frozen=True)
class Result:
    """How a call ended. `folder` and `summary` are the same on all ranks.

    `summary` is what summary.json holds, and is empty after a dry run. `folder` is None if the
    call neither wrote nor read a run's folder. `rank` is that of this process.
    """

    folder: Path | None
    summary: dict[str, Any]
    rank: int = 0

    def __fspath__(self) -> str:
        """Let the result stand for its folder, as in `predict(result, ...)` or `weights=result`."""
        if self.folder is None:
            raise UserError("That result has no folder.\nName a run's folder or a checkpoint.")
        return str(self.folder)

    @property
    def exit_code(self) -> int:
        """What a script returns for this result."""
        return INTERRUPTED_EXIT_CODE if self.summary.get("status") == "interrupted" else 0


def run(flags: Overrides, group: Group) -> int:
    """Do what the flags say on ranks that are connected. Returns the exit code."""
    with open_trainer(flags, group) as trainer:
        return run_trainer(trainer).exit_code


@contextlib.contextmanager
def open_trainer(flags: Overrides, group: Group) -> Iterator[Trainer]:
    """Give a trainer that is ready for its first step. Nothing has been written yet."""
    with open_job(flags, group) as job:
        device = pin_device(job)
        output = open_output(job) if group.rank == 0 else NoOutput()
        ranks = Ranks(group.size, group.adasum_averaged_ranks(device))
        plan, batches = plan_run(job, output, ranks, device)
        model = build_model(plan, batches, group, device)
        broadcast_parameters(model, group)
        strategy = choose_strategy(plan.settings, job.options, group.size)
        step = build_step(job, plan, batches, model, strategy)
        trainer = make_trainer(job, plan, batches, step, output)
        trainer.broadcast_optimizer_state()
        yield trainer


@contextlib.contextmanager
def open_alone(flags: Overrides) -> Iterator[Trainer]:
    """As `open_trainer`, for a tool that runs in one process. A failure is a plain `RunError`."""
    try:
        with open_trainer(flags, SoloGroup()) as trainer:
            yield trainer
    except AgreedFailure as failure:
        raise failure.error from None


def run_trainer(trainer: Trainer) -> Result:
    """Train the run, or only validate it (--evaluate), or only describe it (--dry-run)."""
    if trainer.job.options.dry_run:
        return _describe(trainer)
    _claim_folder(trainer)
    if trainer.plan.will_train:
        return _train(trainer)
    return _evaluate(trainer)


def _opening_lines(trainer: Trainer, folder: Path | None) -> str:
    plan, batches, step, source = trainer.plan, trainer.batches, trainer.step, trainer.output.source
    notes = _notes_on_scores(trainer)
    return opening_lines(
        plan, batches, step, trainer.group, folder, source, not plan.will_train, notes
    )


def _notes_on_scores(trainer: Trainer) -> list[str]:
    settings, data = trainer.settings, trainer.batches.data
    count = max(len(data.val), len(data.test))
    if settings.multi_label and not (trainer.plan.will_train or trainer.plan.checkpoint):
        return ["--weights brings no thresholds, so each class counts from 0.5; --resume has them"]
    if settings.multi_label and not (trainer.plan.will_train or trainer.progress.thresholds):
        return ["no thresholds are stored with this model, so each class counts from 0.5"]
    if settings.open_set:
        return []
    if settings.enable_model_parallel or has_ranking_scores(settings, trainer.metrics, count):
        return []
    return [
        f"auc and map are left out on {count:,} images of {settings.num_classes:,} classes, where "
        f"they take {8 * count * settings.num_classes / 2**30:,.1f} GiB; --metrics auc adds both"
    ]


def _describe(trainer: Trainer) -> Result:
    output = trainer.output
    parts = [format_config(trainer.settings), _opening_lines(trainer, output.intended_path)]
    if trainer.plan.will_train:
        parts.append(estimate_needs(trainer.plan, trainer.batches, trainer.step, trainer.group))
    output.say("\n".join([*parts, "Nothing was trained or written (--dry-run)."]))
    return Result(None, {}, trainer.group.rank)


def _claim_folder(trainer: Trainer) -> None:
    output = trainer.output
    with fail_together(trainer.group):
        output.claim(trainer.plan)
    output.say(_opening_lines(trainer, _path_of(output.folder)))
    plan = trainer.plan
    if trainer.job.options.quiet and plan.checkpoint and plan.will_train and output.folder:
        for change in plan.resolved.notes:  # A changed run must not go unnoticed.
            warn(f"{change} for the rest of the run in {output.folder.path}.")


def _path_of(folder: RunFolder | None) -> Path | None:
    return folder.path if folder else None


def _evaluate(trainer: Trainer) -> Result:
    progress, group, output = trainer.evaluate(), trainer.group, trainer.output
    trainer.check_broken_images()
    assert progress.val
    for line in evaluation_lines(progress.val, trainer.criterion):
        output.say(line)
    output.say(f"evaluated  {progress.scores_line}")
    stored = trainer.plan.checkpoint or {}
    sums = MetricSums(**stored.get("report", {}).get("run", {}))
    skipped = stored.get("skipped_steps", 0)
    summary = summarise("evaluated", trainer.settings, progress, sums, skipped, group.size)
    with fail_together(group):
        output.write_summary(summary)
    return _result(trainer, _path_of(output.folder) or output.intended_path, summary)


def _train(trainer: Trainer) -> Result:
    plan, group, output = trainer.plan, trainer.group, trainer.output
    # Ctrl-C must not wait for the first step if that step would replace another run.
    HEARTBEAT.can_stop = not trainer.job.options.overwrite
    plan.release_weights()
    is_new, changes_a_run = group.broadcast_object((output.is_new, output.changes_a_run))
    earlier_summary = {}
    if len(trainer.batches.data.test) and not plan.resolved.notes:  # A change may be of its images.
        earlier_summary = group.broadcast_object(output.earlier_summary())
    if is_new:
        # Saving now makes a run resumable from its first moment, and shows a disk that is full.
        trainer.save()
        with fail_together(group):
            output.stage(plan.settings, plan.splits)
    # Otherwise the trainer publishes the run after its first step. With an epoch's steps all
    # taken, it validates and saves before that step.
    if plan.progress.epoch_is_trained or not changes_a_run:
        trainer.publish()
    trainer.callbacks.on_start(group.broadcast_object(_path_of(output.folder)))
    with HEARTBEAT.doing("training"):
        progress = trainer.fit()
    output.loggers.close()
    trainer.publish()  # If no step was due.
    if progress is plan.progress and plan.resolved.notes and not is_new:
        trainer.save()  # No step was due, but changed settings must still last.
    return _finish(trainer, earlier_summary)


def _finish(trainer: Trainer, earlier_summary: dict[str, Any]) -> Result:
    progress, group, output = trainer.progress, trainer.group, trainer.output
    status, of_test = _status(trainer), {}
    if status == "finished" and len(trainer.batches.data.test):
        of_test = _test(trainer, earlier_summary)
        if not of_test:
            status = "interrupted"  # So that the job is resumed, and scores it then.
    HEARTBEAT.phase = "finishing"
    skipped = max(group.allgather_object(trainer.step.skipped_steps))
    sums = trainer.log.whole_run
    summary = summarise(status, trainer.settings, progress, sums, skipped, group.size) | of_test
    restarts = read_restarts(output.folder.path) if output.folder else []
    if restarts:
        summary["restarts"] = restarts
    with fail_together(group):
        output.write_summary(summary)
    result = _result(trainer, _path_of(output.folder), summary)
    assert result.folder
    output.say(_closing_lines(trainer, summary, result.folder))
    output.finish(summary)
    trainer.callbacks.on_end(progress, result.summary)
    _report_end(status, trainer.stop.cause)
    return result


def _report_end(status: str, cause: str | None) -> None:
    if status != "interrupted":
        report("done")
    else:
        outcome: Outcome = "out_of_time" if cause == TIME_LIMIT else "interrupted"
        report(outcome, f"a rank was stopped by {cause}")


def _test(trainer: Trainer, earlier_summary: dict[str, Any]) -> dict[str, Any]:
    """The summary's entries for the test split, or none if a stop has cut its scoring short."""
    entries = stored_entries_of_test(earlier_summary, trainer.progress)
    if not entries or entries["test"]["count"] != len(trainer.batches.data.test):
        scores = trainer.test()
        if scores is None:
            return {}
        entries = entries_of_test(scores, trainer.criterion)
    with fail_together(trainer.group):
        trainer.output.loggers.log_test(trainer.progress, entries["test"])
    return entries


def _closing_lines(trainer: Trainer, summary: dict[str, Any], folder: Path) -> str:
    goal, progress = trainer.goal, trainer.progress
    ended_early = goal.ran_out_of_patience(progress) and progress.epoch < goal.epochs
    line = closing_line(
        summary,
        goal.reached_accuracy(progress),
        trainer.plan.progress,
        folder,
        trainer.stop.cause,
        _modules_of_parts(trainer),
        trainer.criterion,
        goal.patience if ended_early else 0,
    )
    return "\n".join([*score_lines(summary), line])


def _modules_of_parts(trainer: Trainer) -> list[str]:
    """The modules that a resume of this run must be given."""
    settings = trainer.settings
    names = [getattr(settings, setting) or "" for setting in (*BY_SETTING, "best_metric")]
    names += settings.metrics
    modules = [name.partition(":")[0] for name in names if is_reference(name)]
    return list(dict.fromkeys([*trainer.job.options.plugin, *modules]))


def _status(trainer: Trainer) -> str:
    if trainer.goal.finished(trainer.progress):
        return "finished"
    if trainer.goal.wanted(trainer.progress) or trainer.stop.cause == ASKED_BY_CALLBACK:
        return "stopped"
    return "interrupted"


def _result(trainer: Trainer, folder: Path | None, summary: dict[str, Any]) -> Result:
    folder, as_written = trainer.group.broadcast_object((folder, to_json(summary)))
    return Result(folder, json.loads(as_written), trainer.group.rank)

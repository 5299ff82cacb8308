"""The training loop, for every data set, launcher and number of ranks."""

from collections.abc import Callable

from ringdance.config.settings import Settings, Stopping
from ringdance.data.batches import Batches
from ringdance.optim.ema import update_weight
from ringdance.optim.schedule import learning_rate
from ringdance.parallel import Group
from ringdance.runs.progress import Progress, Stop
from ringdance.runtime.deferred_sums import without_waiting
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.stop import StopController
from ringdance.training.broken_images import BrokenImages, TooManyBroken
from ringdance.training.checkpoints import Checkpoints
from ringdance.training.evaluation import evaluate, ways_to_score
from ringdance.training.step import TrainStep
from ringdance.training.train_metrics import TrainMetrics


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
    after_first_step: Callable[[], None] | None = None,
) -> Progress:
    """Train from `progress` until `stop` or an alarm. Returns the position, which is saved."""
    lead_steps, writer = strategy.strategy.lead_steps, checkpoints.writer
    alarms = alarms or StopController(Stopping(), group, lead_steps)
    if strategy.runs_behind_host:
        lead_steps = without_waiting(group, lead_steps)
    broken = BrokenImages(batches, settings.max_broken, group, lead_steps)
    first_step = progress.step + 1
    try:
        while not (stop.wanted(progress) or alarms.cause):
            left_of_epoch = batches.train(progress.epoch, progress.samples_in_epoch)
            for batch in strategy.prefetching(report.timed(HEARTBEAT.beating(left_of_epoch))):
                rate = learning_rate(settings, progress.epochs_done)
                outcome = strategy.step(batch, rate)
                progress = progress.after_step()
                if progress.step == first_step and after_first_step:
                    after_first_step()
                if strategy.average:
                    strategy.average.update(update_weight(settings, progress))
                report.step(progress, rate, outcome)
                broken.after_step(progress.step, is_due=progress.step % settings.log_every == 0)
                alarms.after_step(progress.step, writer.is_running, writer.has_failed)
                if stop.wanted(progress) or alarms.cause:
                    report.finish_steps()
                    broken.check()
                    break
                if alarms.take_save():
                    checkpoints.save(progress, in_background=True)
            else:
                report.finish_steps()
                scores = [
                    evaluate(strategy, alarms.until_raised(batches.val()), group, tta)
                    for tta in ways_to_score(settings.tta, stop.may_finish(progress))
                ]
                broken.check()
                if alarms.all_got_through():  # Or else the resumed run validates.
                    progress = progress.after_epoch(*scores)
                    report.epoch(progress, strategy.strategy.distance())
            with alarms.saving():
                checkpoints.save(progress)
    except TooManyBroken:
        with alarms.saving():
            checkpoints.save(progress)
        raise
    return progress

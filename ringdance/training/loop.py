"""The training loop, for every data set, launcher and number of ranks."""

from parallel import Group
from ringdance.data.batches import Batches
from ringdance.training.averaging import update_weight
from ringdance.training.broken_images import BrokenImages, TooManyBroken
from ringdance.training.checkpoints import Checkpoints
from ringdance.training.evaluation import evaluate
from ringdance.training.progress import Progress, Stop
from ringdance.training.report import Report
from ringdance.training.schedule import learning_rate
from ringdance.training.settings import Settings
from ringdance.training.strategy import Strategy


def train(
    progress: Progress,
    stop: Stop,
    settings: Settings,
    batches: Batches,
    strategy: Strategy,
    report: Report,
    checkpoints: Checkpoints,
    group: Group,
) -> Progress:
    """Train from `progress` until `stop`. Returns the position reached, which is saved."""
    broken = BrokenImages(batches, settings.max_broken, group, strategy.exchange.lead_steps)
    try:
        while not stop.wanted(progress):
            for batch in report.timed(batches.train(progress.epoch, progress.samples_in_epoch)):
                rate = learning_rate(settings, progress.epochs_done)
                outcome = strategy.step(batch, rate)
                progress = progress.after_step()
                if strategy.average:
                    strategy.average.update(update_weight(settings, progress))
                report.step(progress, rate, outcome)
                broken.after_step(progress.step, is_due=progress.step % settings.log_every == 0)
                if stop.wanted(progress):
                    broken.check()
                    break
            else:
                scores = evaluate(strategy, batches.val(), group)
                broken.check()
                progress = progress.after_epoch(scores)
                report.epoch(progress, strategy.exchange.distance())
            checkpoints.save(progress)
    except TooManyBroken:
        checkpoints.save(progress)
        raise
    return progress

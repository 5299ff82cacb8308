"""The training loop, for every data set, launcher and number of ranks."""

from parallel import Group
from ringdance.data.batches import Batches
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
    while not stop.wanted(progress):
        for batch in report.timed(batches.train(progress.epoch, progress.samples_in_epoch)):
            rate = learning_rate(settings, progress.epochs_done)
            outcome = strategy.step(batch, rate)
            progress = progress.after_step()
            report.step(progress, rate, outcome)
            if stop.wanted(progress):
                break
        else:
            progress = progress.after_epoch(evaluate(strategy, batches.val(), group))
            report.epoch(progress)
        checkpoints.save(progress)
    return progress

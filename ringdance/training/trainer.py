"""The training loop, for every data set, launcher and number of ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringdance.data.batches import Batch, Batches, MicroBatch
from ringdance.data.splits import TEST, VALIDATION, Samples, named_splits
from ringdance.objectives.thresholds import DEFAULT_THRESHOLD
from ringdance.optim.ema import update_weight
from ringdance.optim.schedule import learning_rate
from ringdance.runs.progress import Progress, Scores, Stop
from ringdance.runtime.activities import VALIDATING
from ringdance.runtime.deferred_sums import without_waiting
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.stop import ASKED_BY_CALLBACK, StopController
from ringdance.training.best_weights import best_weights
from ringdance.training.broken_images import BrokenImages, TooManyBroken
from ringdance.training.callbacks import Callbacks
from ringdance.training.checkpoints import Checkpointer, Stateful
from ringdance.training.evaluation import (
    Forward,
    evaluate,
    score_model,
    sparing_memory,
    ways_to_score,
)
from ringdance.training.job import Job
from ringdance.training.metrics import find_criterion, find_metrics, refuse_undefined
from ringdance.training.norm_statistics import latest_batches, measure, training_norms
from ringdance.training.output import NoOutput
from ringdance.training.plan import RunPlan
from ringdance.training.step import TrainStep
from ringdance.training.train_metrics import TrainMetrics


class ScoringPass(NamedTuple):
    """This rank's `batches` of a split. Once they are over, `samples` returns their numbers.

    If the batches hold other inputs than the model's, `forward` gives their logits.
    """

    batches: Iterable[MicroBatch]
    samples: Callable[[], NDArray[np.int64]]
    forward: Forward | None = None


class Trainer:
    """Trains, validates and saves one run. Every rank makes one, and calls each method.

    `progress` is the run's position. `goal` says when the run has done what was asked, and
    `stop` whether a signal, a clock or a callback ends it earlier.
    """

    def __init__(
        self, job: Job, plan: RunPlan, batches: Batches, step: TrainStep, output: NoOutput
    ) -> None:
        self.job, self.plan, self.batches, self.step, self.output = job, plan, batches, step, output
        self.settings, self.group, self.progress = plan.settings, job.group, plan.progress
        settings, group, lead_steps = plan.settings, job.group, step.strategy.lead_steps
        last_step = job.options.stop_after_steps
        self.goal = Stop(
            settings.epochs, settings.desired_acc, last_step, settings.patience, settings.val_every
        )
        self.stop = StopController(job.stopping, group, lead_steps)
        self.log = TrainMetrics(settings, group, step.device, lead_steps, output.loggers)
        with fail_together(group):
            self.metrics = find_metrics(plan, batches, job.typed, warns=group.rank == 0)
            self.criterion = find_criterion(plan, self.metrics)
            if plan.will_train:
                refuse_undefined(self.criterion, batches.data)
            self.callbacks = Callbacks(
                job.options.callbacks, plan, step, self.log, self.stop, group
            )
        parts: dict[str, Stateful] = {"report": self.log, "callbacks": self.callbacks}
        self.checkpointer = Checkpointer(plan, batches, step, parts, group, output)
        if step.runs_behind_host:
            lead_steps = without_waiting(group, lead_steps)
        self._broken_images = BrokenImages(batches, settings.max_broken, group, lead_steps)
        self._is_published = False

    def broadcast_optimizer_state(self) -> None:
        """Seed each rank, and give it the optimizer's and all other state of a resumed run."""
        if self.plan.will_train and not self.job.options.dry_run:
            self.checkpointer.restore()

    def fit(self) -> Progress:
        """Train until the goal is reached or a stop is agreed. Returns the position, once saved."""
        try:
            while not self._must_stop():
                is_trained = self.train_epoch()
                with self.step.strategy.between_steps():
                    if is_trained:
                        self.validate()
                    self.save()
        except TooManyBroken:
            self.save()
            raise
        return self.progress

    def train_epoch(self) -> bool:
        """Train on what is left of the epoch. Returns False if the run must stop first."""
        for batch in self._train_batches():
            lr = learning_rate(self.settings, self.progress.epochs_done)
            outcome = self.step.step(batch, lr)
            self.progress = self.progress.after_step()
            self.publish()
            if self.step.average:
                self.step.average.update(update_weight(self.settings, self.progress))
            self.callbacks.on_step(self.progress, lr, batch, outcome)
            self.log.step(self.progress, lr, outcome)
            self._poll()
            if self._must_stop():
                self.log.finish_steps()
                self._broken_images.check()
                return False
            if self.stop.take_save():
                with self.stop.pausing_to_save():
                    self.checkpointer.save(self.progress, in_background=True)
        self.log.finish_steps()
        return True

    def validate(self) -> None:
        """Score the model and end the epoch. If a stop cuts that short, the resumed run does it."""
        if not self.goal.is_validation_due(self.progress):
            self._end_unvalidated_epoch()
            return
        self._measure_statistics()
        val, val_tta = self._score(self.goal.may_finish(self.progress), may_stop=True)
        self._broken_images.check()
        if not self.stop.all_got_through():
            return
        self._require_matches(val, VALIDATION)
        self.progress = self.progress.after_epoch(val, val_tta, self.criterion)
        record = self.log.end_epoch(self.progress, self.step.strategy.distance())
        self.callbacks.on_epoch(self.progress, record)
        self.log.log_epoch(self.progress, record)

    def _end_unvalidated_epoch(self) -> None:
        self._broken_images.check()
        self.progress = self.progress.after_unvalidated_epoch()
        record = self.log.end_unvalidated_epoch(self.progress)
        self.callbacks.on_epoch(self.progress, record)
        self.log.loggers.show_epoch(self.progress, record)

    def evaluate(self) -> Progress:
        """Score the model without training. Returns the position with those scores."""
        thresholds = self.progress.thresholds
        if self.settings.multi_label and not thresholds:  # The model has never been validated.
            thresholds = (DEFAULT_THRESHOLD,) * self.settings.num_classes
        val, val_tta = self._score(is_final=True, may_stop=False, thresholds=thresholds)
        self._require_matches(val, VALIDATION)
        self.progress = replace(self.progress, val=val, val_tta=val_tta)
        return self.progress

    def test(self) -> Scores | None:
        """Score the test split with best.pt. Returns None if a stop cuts that short."""
        images = self.pass_over(TEST)
        batches = images.batches
        if self.stop.cause != ASKED_BY_CALLBACK:  # That only asks to end the training.
            batches = self.stop.until_raised(batches)
        step, group, split = self.step, self.group, self.batches.data.test
        subjects = partial(self._subjects, split, images)
        with (
            HEARTBEAT.doing(VALIDATING),
            sparing_memory(step),
            best_weights(step, self.settings, group, self.output.folder) as thresholds,
        ):
            scores = score_model(
                step,
                batches,
                group,
                "none",
                self.metrics,
                len(split),
                thresholds,
                subjects,
                images.forward,
            )
        self._broken_images.check()
        if not self.stop.all_got_through():
            return None
        self._require_matches(scores, TEST)
        return scores

    def _require_matches(self, scores: Scores, split: str) -> None:
        if self.settings.open_set:
            self._broken_images.require_scored(scores.count, split)

    def check_broken_images(self) -> None:
        """Name the images that could not be decoded, and fail if they are too many."""
        self._broken_images.check()

    def save(self) -> None:
        """Write a checkpoint, and wait until it is on the disk."""
        with self.stop.saving():
            if not self.stop.cause:  # A job that is being stopped may have only seconds.
                self._measure_statistics()
            self.checkpointer.save(self.progress)

    def publish(self) -> None:
        """Let the run take over its folder, and open its records. Later calls do nothing."""
        if self._is_published:
            return
        self._is_published = HEARTBEAT.can_stop = True
        with HEARTBEAT.doing("saving", patient=True):
            self.group.barrier()  # The first step may have failed on another rank alone.
            with fail_together(self.group):
                self.output.publish(self.plan, has_loader=self.batches.loader is not None)

    def _measure_statistics(self) -> None:
        """Give the scored model BatchNorm statistics of its own, if the strategy calls for that."""
        step, progress = self.step, self.progress
        is_known = step.statistics and step.statistics.step == progress.step
        if is_known or not (step.strategy.needs_new_statistics and progress.step):
            return
        norms = training_norms(step.model)
        if norms:
            batches = HEARTBEAT.beating(latest_batches(self.batches, progress))
            with step.evaluation_model() as model, step.autocast():
                step.statistics = measure(model, norms, batches, self.group, progress.step)

    def _must_stop(self) -> bool:
        return self.goal.wanted(self.progress) or self.stop.cause is not None

    def _train_batches(self) -> Iterator[Batch]:
        batches = self.batches.train(self.progress.epoch, self.progress.samples_in_epoch)
        return self.step.prefetching(self.log.timed(HEARTBEAT.beating(batches)))

    def _poll(self) -> None:
        """Trade news of broken images, signals and timers with the other ranks."""
        step, writer = self.progress.step, self.output.writer
        HEARTBEAT.step = step
        self._broken_images.after_step(step, is_due=step % self.settings.log_every == 0)
        self.stop.after_step(step, writer.is_running, writer.has_failed, writer.seconds)

    def _score(
        self, is_final: bool, may_stop: bool, thresholds: tuple[float, ...] | None = None
    ) -> tuple[Scores, Scores | None]:
        """The plain scores, and after the last epoch also those with test-time augmentation."""
        scores = []
        for tta in ways_to_score(self.settings.tta, is_final):
            images = self.pass_over(VALIDATION)
            if may_stop:
                images = images._replace(batches=self.stop.until_raised(images.batches))
            scores.append(self.score(images, tta, thresholds))
            thresholds = scores[0].thresholds  # Those of the plain pass are the saved ones.
        return scores[0], next(iter(scores[1:]), None)

    def score(
        self, images: ScoringPass, tta: str = "none", thresholds: tuple[float, ...] | None = None
    ) -> Scores:
        """Score the model on one pass over the validation images."""
        step, group, split = self.step, self.group, self.batches.data.val
        subjects = partial(self._subjects, split, images)
        return evaluate(
            step,
            images.batches,
            group,
            tta,
            self.metrics,
            len(split),
            thresholds,
            subjects,
            images.forward,
        )

    def pass_over(self, name: str) -> ScoringPass:
        """Return this rank's part of the validation or the test split."""
        split = named_splits(self.batches.data)[name]
        batches = self.batches.val() if name == VALIDATION else self.batches.test()
        return ScoringPass(batches, partial(self.batches.scored_samples, split))

    def _subjects(self, split: Samples, images: ScoringPass) -> NDArray[np.int32] | None:
        """The group of each image of `split` that this rank has just scored. All ranks call it."""
        # Of images in memory, only rank 0 knows the files and their groups.
        groups = self.group.broadcast_object(split.groups)
        if groups is None:
            return None
        return groups[images.samples()]

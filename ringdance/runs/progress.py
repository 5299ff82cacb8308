"""Where a run stands, its latest scores, and when it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ringdance.runs.scores import Best, Criterion, Scores

__all__ = ["Progress", "Scores", "Stop"]

_PLAIN_FIELDS = ("train_count", "global_batch_size", "epoch", "samples_in_epoch", "best_top1")


@dataclass(frozen=True)
class Progress:
    """Holds a run's position and its latest scores. Neither depends on the number of ranks.

    Attributes:
        train_count: The number of training images.
        global_batch_size: The number of images in one optimizer step.
        epoch: The number of epochs that have been trained, and validated if that was due.
        samples_in_epoch: The number of images trained on in the current epoch.
        val: The scores of the latest validation.
        best_top1: The validation top-1 accuracy of the best model so far, in percent.
        is_best: `val` is of the current weights, and is better than all earlier validations.
        val_tta: The latest validation's scores with test-time augmentation, if it used that.
        best: The best model so far.
        thresholds: Those that the latest validation of a multi-label run has chosen.
        has_stale_scores: The latest epoch has ended without a validation.
    """

    train_count: int
    global_batch_size: int
    epoch: int = 0
    samples_in_epoch: int = 0
    val: Scores | None = None
    best_top1: float | None = None
    is_best: bool = False
    val_tta: Scores | None = None
    best: Best | None = None
    thresholds: tuple[float, ...] | None = None
    has_stale_scores: bool = False

    @property
    def scores_line(self) -> str:
        """The latest validation scores as one line for the console."""
        line = str(self.val)
        if self.val_tta:
            title = "recall@1" if self.val_tta.is_of_search else "top-1"
            line += f"  |  with TTA {title} {self.val_tta.top1:.2f}%"
        return line

    @property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in an epoch. The last partial batch is dropped."""
        return self.train_count // self.global_batch_size

    @property
    def step_in_epoch(self) -> int:
        """The number of steps taken in the current epoch."""
        return self.samples_in_epoch // self.global_batch_size

    @property
    def step(self) -> int:
        """The number of steps taken in the whole run."""
        return self.epoch * self.steps_per_epoch + self.step_in_epoch

    @property
    def epochs_done(self) -> float:
        """The number of epochs trained, including the fraction of the current one."""
        return self.epoch + self.step_in_epoch / self.steps_per_epoch

    @property
    def epoch_is_trained(self) -> bool:
        """Whether all steps of the current epoch are taken, so that its validation is due."""
        return self.step_in_epoch == self.steps_per_epoch

    def after_step(self) -> Self:
        """Return the position after one more optimizer step."""
        samples = self.samples_in_epoch + self.global_batch_size
        return replace(self, samples_in_epoch=samples, is_best=False)

    def after_epoch(
        self, val: Scores, val_tta: Scores | None = None, criterion: Criterion | None = None
    ) -> Self:
        """Return the position at the start of the next epoch, with the scores of this one.

        `criterion` picks the best model. Once there is one, its own criterion stays in force.
        """
        epoch, best = self.epoch + 1, self.best
        if best:
            best = best.after(epoch, val)
        elif self.best_top1 is None or val.top1 > self.best_top1:
            best = Best(criterion or Criterion(), epoch, val, epoch)
        moved = replace(self, epoch=epoch, samples_in_epoch=0, val=val, val_tta=val_tta)
        moved = replace(moved, is_best=best is not self.best, thresholds=val.thresholds)
        moved = replace(moved, has_stale_scores=False)
        return moved.with_best(best) if best else moved

    def after_unvalidated_epoch(self) -> Self:
        """Return the position at the start of the next epoch, with the scores as they were."""
        return replace(self, epoch=self.epoch + 1, samples_in_epoch=0, has_stale_scores=True)

    @property
    def is_validated(self) -> bool:
        """Whether `val` is of the current weights."""
        return bool(self.val) and not (self.samples_in_epoch or self.has_stale_scores)

    def before_training(self, val: Scores, criterion: Criterion) -> Self:
        """Return the first position, with the scores of a model that has taken no step yet."""
        scored = replace(self, val=val, is_best=True, thresholds=val.thresholds)
        return scored.with_best(Best(criterion, 0, val, 0))

    def with_best(self, best: Best | None) -> Self:
        """Return the same position with another best model, or with none."""
        return replace(self, best=best, best_top1=best.val.top1 if best else None)

    @property
    def epochs_without_gain(self) -> int:
        """The number of epochs since the score that picks the best model last got better."""
        return self.epoch - self.best.improved_epoch if self.best else 0

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the scores as plain values, for a checkpoint."""
        state = {name: getattr(self, name) for name in (*_PLAIN_FIELDS, "step")}
        state["val"] = self.val.as_dict() if self.val else None
        if self.val_tta:
            state["val_tta"] = self.val_tta.as_dict()
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild the position from the result of `state_dict`."""
        known = {name: state[name] for name in _PLAIN_FIELDS if name in state}
        for name in ("val", "val_tta"):
            if state.get(name):
                known[name] = Scores.from_dict(state[name])
        return cls(**known)

    def sections(self) -> dict[str, Any]:
        """Return the checkpoint's sections `progress`, and `selection` and `thresholds` if due."""
        # They are apart because earlier releases fail on a key in `progress` that is new to them.
        sections: dict[str, Any] = {"progress": self.state_dict()}
        if self.best and self.val:
            sections["selection"] = self.best.state_dict() | {"latest": self.val.state_dict()}
        if self.thresholds is not None:
            sections["thresholds"] = list(self.thresholds)
        if self.has_stale_scores:
            sections["has_stale_scores"] = True
        return sections

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Rebuild all that `sections` has returned."""
        progress = cls.from_state_dict(checkpoint["progress"])
        progress = replace(progress, has_stale_scores=bool(checkpoint.get("has_stale_scores")))
        selection = checkpoint.get("selection")
        if selection:
            val = Scores.from_state_dict(selection["latest"])
            progress = replace(progress, val=val, best=Best.from_state_dict(selection))
        if "thresholds" in checkpoint:
            progress = replace(progress, thresholds=tuple(checkpoint["thresholds"]))
        return progress


@dataclass(frozen=True)
class Stop:
    """Decides when a run has trained enough: by its epochs, its scores or a number of steps.

    `desired_acc` is a fraction if it is at most 1, and otherwise in percent. 0 turns it off.
    `patience` is the number of validations without a better score that ends the run, or 0.
    """

    epochs: int
    desired_acc: float = 0
    after_steps: int | None = None
    patience: int = 0
    val_every: int = 1

    def is_validation_due(self, progress: Progress) -> bool:
        """Return whether the epoch that has just been trained is one of those that are scored."""
        return (progress.epoch + 1) % self.val_every == 0 or progress.epoch + 1 >= self.epochs

    def reached_accuracy(self, progress: Progress) -> bool:
        """Return whether the epoch that has just been validated reached `desired_acc`."""
        if not self.desired_acc or progress.val is None or not progress.is_validated:
            return False
        percent = self.desired_acc
        if percent <= 1:
            percent *= 100
        return progress.val.top1 >= percent - 1e-9  # The margin is for rounding, as in 0.07 * 100.

    def ran_out_of_patience(self, progress: Progress) -> bool:
        """Return whether the epoch that has just been validated used up the `patience`."""
        is_over = 0 < self.patience * self.val_every <= progress.epochs_without_gain
        return is_over and progress.is_validated

    def finished(self, progress: Progress) -> bool:
        """Return whether the run is complete: all epochs are done, or its scores end it early."""
        ends_early = self.reached_accuracy(progress) or self.ran_out_of_patience(progress)
        return progress.epoch >= self.epochs or ends_early

    def may_finish(self, progress: Progress) -> bool:
        """Return whether the validation that is now due may be the run's last."""
        is_last_chance = 0 < self.patience * self.val_every <= progress.epochs_without_gain + 1
        return progress.epoch + 1 >= self.epochs or bool(self.desired_acc) or is_last_chance

    def wanted(self, progress: Progress) -> bool:
        """Return whether to stop now, because the run is finished or has taken `after_steps`.

        If that step ends an epoch, a validation that is due comes before the run stops.
        """
        at_limit = self.after_steps is not None and progress.step >= self.after_steps
        return self.finished(progress) or (at_limit and not progress.epoch_is_trained)

"""Where a run stands, its latest scores, and when it stops."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Scores:
    """Holds the result of one validation, of `count` images.

    `top1` and `top5` are in percent, and `correct1` counts the correct images. `loss` is the mean
    cross-entropy without label smoothing. `metrics` are the other scores that the run asked for.
    """

    count: int
    correct1: int
    top1: float
    top5: float
    loss: float
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        further = "".join(f"  {name} {value:.4g}" for name, value in self.metrics.items())
        return (
            f"val loss {self.loss:.4f}  top-1 {self.top1:.2f}% ({self.correct1}/{self.count})  "
            f"top-5 {self.top5:.2f}%{further}"
        )

    def as_dict(self) -> dict[str, Any]:
        """Return all scores side by side, as the run's files hold them."""
        scores = asdict(self)
        further = scores.pop("metrics")
        return scores | further

    @classmethod
    def from_dict(cls, scores: dict[str, Any]) -> Self:
        """Rebuild the scores from the result of `as_dict`."""
        further = dict(scores)
        usual = {name: further.pop(name) for name in ("count", "correct1", "top1", "top5", "loss")}
        return cls(**usual, metrics=further)


@dataclass(frozen=True)
class Progress:
    """Holds a run's position and its latest scores. Neither depends on the number of ranks.

    Attributes:
        train_count: The number of training images.
        global_batch_size: The number of images in one optimizer step.
        epoch: The number of epochs that have been trained and validated.
        samples_in_epoch: The number of images trained on in the current epoch.
        val: The scores of the latest validation.
        best_top1: The best validation top-1 accuracy so far, in percent.
        is_best: `val` is of the current weights, and is better than all earlier validations.
        val_tta: The latest validation's scores with test-time augmentation, if it used that.
    """

    train_count: int
    global_batch_size: int
    epoch: int = 0
    samples_in_epoch: int = 0
    val: Scores | None = None
    best_top1: float | None = None
    is_best: bool = False
    val_tta: Scores | None = None

    @property
    def scores_line(self) -> str:
        """The latest validation scores as one line for the console."""
        line = str(self.val)
        if self.val_tta:
            line += f"  |  with TTA top-1 {self.val_tta.top1:.2f}%"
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

    def after_epoch(self, val: Scores, val_tta: Scores | None = None) -> Self:
        """Return the position at the start of the next epoch, with the scores of this one."""
        is_best = self.best_top1 is None or val.top1 > self.best_top1
        best_top1 = val.top1 if is_best else self.best_top1
        moved = replace(self, epoch=self.epoch + 1, samples_in_epoch=0)
        return replace(moved, val=val, val_tta=val_tta, best_top1=best_top1, is_best=is_best)

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the scores as plain values, for a checkpoint."""
        state = asdict(self) | {"step": self.step}
        del state["is_best"]
        del state["val_tta"]
        if self.val:
            state["val"] = self.val.as_dict()
        if self.val_tta:
            state["val_tta"] = self.val_tta.as_dict()
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild the position from the result of `state_dict`."""
        known = {name: value for name, value in state.items() if name != "step"}
        for name in ("val", "val_tta"):
            if state.get(name):
                known[name] = Scores.from_dict(state[name])
        return cls(**known)


@dataclass(frozen=True)
class Stop:
    """Decides when a run has trained enough: by its epochs, its accuracy or a number of steps.

    `desired_acc` is a fraction if it is at most 1, and otherwise in percent. 0 turns it off.
    """

    epochs: int
    desired_acc: float = 0
    after_steps: int | None = None

    def reached_accuracy(self, progress: Progress) -> bool:
        """Return whether the epoch that has just been validated reached `desired_acc`."""
        if not self.desired_acc or progress.val is None or progress.samples_in_epoch:
            return False
        percent = self.desired_acc
        if percent <= 1:
            percent *= 100
        return progress.val.top1 >= percent - 1e-9  # The margin is for rounding, as in 0.07 * 100.

    def finished(self, progress: Progress) -> bool:
        """Return whether the run is complete: all epochs are done, or the accuracy is reached."""
        return progress.epoch >= self.epochs or self.reached_accuracy(progress)

    def may_finish(self, progress: Progress) -> bool:
        """Return whether the validation that is now due may be the run's last."""
        return progress.epoch + 1 >= self.epochs or bool(self.desired_acc)

    def wanted(self, progress: Progress) -> bool:
        """Return whether to stop now, because the run is finished or has taken `after_steps`.

        If that step ends an epoch, the epoch is validated before the run stops.
        """
        at_limit = self.after_steps is not None and progress.step >= self.after_steps
        return self.finished(progress) or (at_limit and not progress.epoch_is_trained)

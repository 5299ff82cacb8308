"""Where a run stands, its latest scores, and when it stops."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Scores:
    """The result of one validation, of `count` images.

    `top1` and `top5` are in percent, and `loss` is the mean cross-entropy without smoothing.
    `metrics` are the further scores that the run has asked for.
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
        """Undo `as_dict`."""
        further = dict(scores)
        usual = {name: further.pop(name) for name in ("count", "correct1", "top1", "top5", "loss")}
        return cls(**usual, metrics=further)


@dataclass(frozen=True)
class Progress:
    """The position is (`epoch`, `samples_in_epoch`), which no number of ranks can change.

    `epoch` counts the epochs that are trained and validated. `val` is the latest validation, and
    `is_best` says that it was of these very weights and beat all earlier ones. `val_tta` is the
    same with test-time augmentation, if that validation had it.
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
        with_views = f"  |  with TTA top-1 {self.val_tta.top1:.2f}%" if self.val_tta else ""
        return f"{self.val}{with_views}"

    @property
    def steps_per_epoch(self) -> int:
        return self.train_count // self.global_batch_size

    @property
    def step_in_epoch(self) -> int:
        return self.samples_in_epoch // self.global_batch_size

    @property
    def step(self) -> int:
        return self.epoch * self.steps_per_epoch + self.step_in_epoch

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.step_in_epoch / self.steps_per_epoch

    @property
    def epoch_is_trained(self) -> bool:
        return self.step_in_epoch == self.steps_per_epoch

    def after_step(self) -> Self:
        samples = self.samples_in_epoch + self.global_batch_size
        return replace(self, samples_in_epoch=samples, is_best=False)

    def after_epoch(self, val: Scores, val_tta: Scores | None = None) -> Self:
        is_best = self.best_top1 is None or val.top1 > self.best_top1
        best_top1 = val.top1 if is_best else self.best_top1
        moved = replace(self, epoch=self.epoch + 1, samples_in_epoch=0)
        return replace(moved, val=val, val_tta=val_tta, best_top1=best_top1, is_best=is_best)

    def state_dict(self) -> dict[str, Any]:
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
        known = {name: value for name, value in state.items() if name != "step"}
        for name in ("val", "val_tta"):
            if state.get(name):
                known[name] = Scores.from_dict(state[name])
        return cls(**known)


@dataclass(frozen=True)
class Stop:
    """`desired_acc` is a share up to 1 and percent above; 0 is none."""

    epochs: int
    desired_acc: float = 0
    after_steps: int | None = None

    def reached_accuracy(self, progress: Progress) -> bool:
        if not self.desired_acc or progress.val is None or progress.samples_in_epoch:
            return False
        percent = self.desired_acc * (100 if self.desired_acc <= 1 else 1)
        return progress.val.top1 >= percent - 1e-9

    def finished(self, progress: Progress) -> bool:
        return progress.epoch >= self.epochs or self.reached_accuracy(progress)

    def may_finish(self, progress: Progress) -> bool:
        """Whether the validation that is now due may be the run's last."""
        return progress.epoch + 1 >= self.epochs or bool(self.desired_acc)

    def wanted(self, progress: Progress) -> bool:
        """An epoch whose steps are all taken is validated before the run stops."""
        at_limit = self.after_steps is not None and progress.step >= self.after_steps
        return self.finished(progress) or (at_limit and not progress.epoch_is_trained)

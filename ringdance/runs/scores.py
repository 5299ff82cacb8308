"""A validation's scores, and the rule by which one model is better than another."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from ringdance.registry.standard_scores import is_search_percent, score_title

_BASIC = ("count", "correct1", "top1", "top5", "loss")
_Estimate = tuple[float, tuple[float, float] | None, float | None]


@dataclass(frozen=True)
class Scores:
    """Holds the result of one validation, of `count` images.

    `top1` and `top5` are in percent, and `correct1` counts the correct images. `loss` is the mean
    cross-entropy without label smoothing.

    Attributes:
        metrics: All other scores, by name.
        shown: Those of the `metrics` that the console shows after each epoch. None is for all.
        of_users: Those of the `metrics` that a user's code has computed.
        intervals: The 95% confidence intervals of the scores that have one.
        baselines: What a model that ignores the image would score, where that is known.
        thresholds: For multi-label data, the probability from which each class counted as present.
    """

    count: int
    correct1: int
    top1: float
    top5: float
    loss: float
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    shown: tuple[str, ...] | None = field(default=None, compare=False)
    of_users: tuple[str, ...] = field(default=(), compare=False)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict, compare=False)
    baselines: dict[str, float] = field(default_factory=dict, compare=False)
    thresholds: tuple[float, ...] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of_estimates(cls, count: int, correct1: int, estimates: Mapping[str, _Estimate]) -> Self:
        """Gather the scores of `count` images from each one's value, interval and baseline."""
        values = {name: value for name, (value, _, _) in estimates.items()}
        scores = cls.from_dict(values | {"count": count, "correct1": correct1})
        for name, (_, interval, baseline) in estimates.items():
            if interval and all(map(math.isfinite, interval)):
                scores.intervals[name] = interval
            if baseline is not None:
                scores.baselines[name] = baseline
        return scores

    @property
    def is_of_search(self) -> bool:
        """Whether --open-set gave these scores. `top1` and `top5` then repeat the recalls."""
        return "recall_at_1" in self.metrics and "recall_at_1" not in self.of_users

    def __str__(self) -> str:
        if self.is_of_search:
            others = [name for name in self.metrics if is_search_percent(name)][1:]
            further = "".join(f"  {score_title(name)} {self.metrics[name]:.2f}%" for name in others)
            first = f"recall@1 {self.top1:.2f}% ({self.correct1}/{self.count})"
            return f"val loss {self.loss:.4f}  {first}{further}"
        shown = [name for name in self.metrics if self.shown is None or name in self.shown]
        further = "".join(f"  {name} {self.metrics[name]:.4g}" for name in shown)
        return (
            f"val loss {self.loss:.4f}  top-1 {self.top1:.2f}% ({self.correct1}/{self.count})  "
            f"top-5 {self.top5:.2f}%{further}"
        )

    def as_dict(self) -> dict[str, Any]:
        """Return all scores side by side, as the run's files hold them."""
        return {name: getattr(self, name) for name in _BASIC} | self.metrics

    @classmethod
    def from_dict(cls, scores: dict[str, Any]) -> Self:
        """Rebuild the scores from the result of `as_dict`."""
        further = dict(scores)
        usual = {name: further.pop(name) for name in _BASIC}
        return cls(**usual, metrics=further)

    def state_dict(self) -> dict[str, Any]:
        """Return the scores with their intervals and baselines, as plain values."""
        intervals = {name: list(interval) for name, interval in self.intervals.items()}
        return {
            "scores": self.as_dict(),
            "of_users": list(self.of_users),
            "intervals": intervals,
            "baselines": self.baselines,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild the scores from the result of `state_dict`."""
        return replace(
            cls.from_dict(state["scores"]),
            of_users=tuple(state["of_users"]),
            intervals={name: (low, high) for name, (low, high) in state["intervals"].items()},
            baselines=state["baselines"],
        )


@dataclass(frozen=True)
class Criterion:
    """Says which score picks best.pt. The defaults are the rule of runs that store none.

    With `breaks_ties`, a tie goes to the lower loss, and otherwise to the earlier model.
    `is_users` marks a user's own metric, whose unit is unknown.
    """

    metric: str = "top1"
    lower_is_better: bool = False
    breaks_ties: bool = False
    is_users: bool = False

    @property
    def title(self) -> str:
        """The score's name in a sentence."""
        return self.metric if self.is_users else score_title(self.metric)

    def text(self, value: float) -> str:
        """Write a value of this score for the console."""
        if self.is_users:
            return f"{value:.4g}"
        return f"{value:.4f}" if self.metric == "loss" else f"{value:.2f}%"

    def value(self, scores: Scores) -> float:
        """Return this score, or NaN if the validation lacks it."""
        return scores.as_dict().get(self.metric, math.nan)

    def beats(self, value: float, other: float) -> bool:
        """Return whether `value` is the better score. Any number beats NaN."""
        if math.isnan(value) or math.isnan(other):
            return not math.isnan(value)
        # Equal means of other classes' scores may differ in their last digit.
        if math.isclose(value, other, rel_tol=1e-13):
            return False
        return value < other if self.lower_is_better else value > other

    def prefers(self, scores: Scores, earlier: Scores) -> bool:
        """Return whether the model with `scores` takes the place of the `earlier` one."""
        value, other = self.value(scores), self.value(earlier)
        if self.beats(value, other):
            return True
        return self.breaks_ties and not self.beats(other, value) and scores.loss < earlier.loss


@dataclass(frozen=True)
class Best:
    """Describes best.pt: the model after `epoch` epochs, whose validation gave `val`.

    `improved_epoch` is when the score last got better. It is earlier than `epoch` if this model
    has only won a tie.
    """

    criterion: Criterion
    epoch: int
    val: Scores
    improved_epoch: int

    @property
    def value(self) -> float:
        """The score that picked the model."""
        return self.criterion.value(self.val)

    def after(self, epoch: int, val: Scores) -> "Best":
        """Return the best model once that of `epoch` has scored `val`. It may still be this one."""
        if not self.criterion.prefers(val, self.val):
            return self
        has_improved = self.criterion.beats(self.criterion.value(val), self.value)
        return Best(self.criterion, epoch, val, epoch if has_improved else self.improved_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the description as plain values."""
        epochs = {"epoch": self.epoch, "improved_epoch": self.improved_epoch}
        return asdict(self.criterion) | epochs | {"best": self.val.state_dict()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Rebuild the description from the result of `state_dict`."""
        criterion = Criterion(**{name: state[name] for name in asdict(Criterion())})
        val = Scores.from_state_dict(state["best"])
        return cls(criterion, state["epoch"], val, state["improved_epoch"])

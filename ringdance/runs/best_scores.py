"""The scores of a run's best model, by whichever metric has picked it. It imports no torch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ringdance.registry.standard_scores import (
    CLASS_SCORES,
    SET_SCORES,
    USUAL_SCORES,
    is_search_percent,
)
from ringdance.runs.records import Record, RunRecords

STANDARD_SCORES = (*USUAL_SCORES, *CLASS_SCORES, *SET_SCORES)
_TOP_SCORES = ("top1", "top5")
_COUNTS = ("count", "correct1")


def is_built_in(name: str, run: RunRecords) -> bool:
    """Tell whether a run's score is ringdance's. A user's own metric may have the same name."""
    if run.settings.get("open_set"):  # It has no others.
        return True
    epochs = run.epochs
    if name not in STANDARD_SCORES or (epochs and name in epochs[-1].get("own_metrics", ())):
        return False
    if run.settings.get("best_metric") or name not in run.last_scores():
        return True
    # An earlier release computed only these, so any other that the run asked for was the user's.
    typed = run.settings.get("metrics")
    asked = [str(each).rpartition(":")[2] for each in typed] if isinstance(typed, list) else []
    return name == "balanced_accuracy" or name not in asked


def is_percent(name: str, runs: Sequence[RunRecords]) -> bool:
    """Tell whether all these runs have a score in percent. A user's own may have any scale."""
    has_percent = name in STANDARD_SCORES or is_search_percent(name)
    return has_percent and name != "loss" and all(is_built_in(name, run) for run in runs)


def best_metric_of(run: RunRecords) -> str:
    """Name the score that picks the run's best.pt."""
    name = (run.summary.get("best") or {}).get("metric") or run.settings.get("best_metric")
    return str(name or "top1").rpartition(":")[2]


def best_metrics(runs: Sequence[RunRecords]) -> list[str]:
    """List the metrics that pick these runs' best models, the most frequent first."""
    return [name for name, _ in Counter(map(best_metric_of, runs)).most_common()] or ["top1"]


def is_informative(name: str, run: RunRecords) -> bool:
    """Top-5 of five classes is always 100%, and a multi-label image has no one class to top."""
    if name not in _TOP_SCORES or name == best_metric_of(run):
        return True
    if run.settings.get("multi_label") or run.settings.get("open_set"):  # The recalls say it.
        return False
    class_count = run.settings.get("num_classes")
    return name == "top1" or not isinstance(class_count, int) or class_count > 5


def asked_scores(runs: Sequence[RunRecords]) -> list[str]:
    """Name the scores that the runs have from --metrics, and that not every run computes."""
    asked = []
    for run in runs:
        typed = run.settings.get("metrics")
        for name in run.last_scores():
            is_typed = isinstance(typed, list) and name in typed
            if not is_built_in(name, run) or (is_typed and name not in USUAL_SCORES):
                asked.append(name)
    return list(dict.fromkeys(asked))


@dataclass(frozen=True)
class BestScores:
    """The scores of best.pt by name, on the `val` and the `test` images. Either may be empty.

    `intervals` has the 95% interval of `metric` under "val" and "test", where it is known.
    """

    metric: str
    lower_is_better: bool
    val: dict[str, float | None] = field(default_factory=dict)
    test: dict[str, float | None] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunRecords) -> Self:
        """Read them from the summary, or from the records of a run that is older or not over."""
        metric, best = best_metric_of(run), run.summary.get("best") or {}
        lower_is_better = bool(best.get("lower_is_better", metric == "loss"))
        val = _scores(best.get("val") or _best_validation(run, metric))
        if metric == "top1" and not best:
            val["top1"] = run.best_top1
        stored: Record = {"val": best.get("interval"), "test": run.summary.get("test_interval")}
        intervals = {split: tuple(ends) for split, ends in stored.items() if _is_interval(ends)}
        return cls(metric, lower_is_better, val, _scores(run.summary.get("test")), intervals)

    def score(self, split: str, name: str) -> float | None:
        """Return one score on "val" or "test", or None if there is none."""
        return (self.test if split == "test" else self.val).get(name)

    def sort_key(self, value: float | None, metrics: Sequence[str]) -> tuple[int, float]:
        """Order by the `metrics`, and only within each by a `value` of it, the best first."""
        if value is None or math.isnan(value):
            return len(metrics), 0
        return metrics.index(self.metric), value if self.lower_is_better else -value


def _best_validation(run: RunRecords, metric: str) -> Record:
    """Only a summary tells which way a user's own metric gets better."""
    sign = 1 if metric == "loss" else -1
    validations = [record.get("val") or {} for record in run.epochs]
    validations = validations or [run.summary.get("val") or {}]
    scored = [val for val in validations if val.get(metric) is not None]
    if not (scored and is_built_in(metric, run)):
        return {}
    if run.settings.get("best_metric"):  # In older runs, a tie went to the earlier model.
        scored.sort(key=lambda val: math.inf if val.get("loss") is None else val["loss"])
    return min(scored, key=lambda val: sign * val[metric])


def _scores(section: Any) -> dict[str, float | None]:
    if not isinstance(section, dict):
        return {}
    numbers = {name: value for name, value in section.items() if isinstance(value, int | float)}
    return {name: numbers.get(name) for name in section if name not in _COUNTS}


def _is_interval(ends: Any) -> bool:
    return isinstance(ends, list) and [isinstance(end, int | float) for end in ends] == [True] * 2

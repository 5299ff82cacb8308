"""Runs that differ only in their seed, with the mean and the standard deviation of their scores."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringdance.reports.scores import Score
from ringdance.runs.best_scores import BestScores, best_metric_of, best_metrics
from ringdance.runs.comparison import chosen_columns, seed_groups, short_texts
from ringdance.runs.records import RunRecords

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
GREY = "#c4c4c4"
"""Of the groups for which no colour is left."""
_MOST_SETTINGS_IN_A_LABEL = 4
# A run of any other status will go on, or was meant to.
_ENDED = ("finished", "stopped", "evaluated")


class Spread(NamedTuple):
    """One score of some runs. `std` is the sample standard deviation, which one run lacks."""

    values: list[float]
    mean: float | None
    std: float | None

    @classmethod
    def of(cls, scores: Iterable[float | None]) -> "Spread":
        """Summarise the scores that are numbers. A run that has diverged may have none."""
        values = [score for score in scores if score is not None and math.isfinite(score)]
        mean = statistics.mean(values) if values else None
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(values, mean, std)


@dataclass
class RunGroup:
    """Runs that differ only in their seed, or one run. `indices` are their places among all."""

    label: str
    indices: list[int]
    runs: list[RunRecords]
    colour: str = GREY

    @property
    def scored_runs(self) -> list[RunRecords]:
        """The runs that have ended, or all if none has. An unfinished one would lower the mean."""
        return [run for run in self.runs if run.status in _ENDED] or self.runs

    @property
    def best_top1(self) -> Spread:
        """Each run's best validation top-1, in percent."""
        return Spread.of(run.best_top1 for run in self.scored_runs)

    @property
    def metric(self) -> str:
        """The score that picks these runs' best models."""
        return best_metric_of(self.runs[0])

    @property
    def has_test(self) -> bool:
        """Whether any of the runs has scored a test split."""
        return any(run.summary.get("test") for run in self.runs)

    def interval(self, split: str) -> tuple[float, float] | None:
        """The 95% interval of one run's `metric` on "val" or "test". A mean of runs has none."""
        if len(self.scored_runs) > 1:
            return None
        return BestScores.of(self.scored_runs[0]).intervals.get(split)

    def spread(self, score: Score) -> Spread:
        """Summarise a column of the tables."""
        return Spread.of(map(score.of, self.scored_runs))

    def last_score(self, name: str, section: str = "val") -> Spread:
        """Summarise one score of each run's latest validation."""
        return Spread.of(run.last_scores(section).get(name) for run in self.scored_runs)

    @property
    def epochs_done(self) -> str:
        """How far the scored runs have come, as `10` or as `8 to 10`."""
        done = sorted(round(run.epochs_done, 2) for run in self.scored_runs)
        if done[0] == done[-1]:
            return f"{done[0]:g}"
        return f"{done[0]:g} to {done[-1]:g}"


def group_runs(runs: Sequence[RunRecords]) -> list[RunGroup]:
    """Group the runs, in their own order unless they are a sweep, whose best group comes first.

    If there are more groups than colours, only the best ones get a colour.
    """
    members = seed_groups(runs)
    labels = _labels([runs[indices[0]] for indices in members])
    groups = []
    for indices, label in zip(members, labels, strict=True):
        if len(indices) == 1:
            label = str(runs[indices[0]].path)
        groups.append(RunGroup(label, indices, [runs[index] for index in indices]))
    has_too_many = len(groups) > len(COLOURS)
    if has_too_many or len(groups) < len(runs):
        metrics = best_metrics(runs)
        groups.sort(key=lambda group: _standing(group, metrics))
    # The last colour is a grey itself.
    for group, colour in zip(groups, COLOURS[:-1] if has_too_many else COLOURS, strict=False):
        group.colour = colour
    return groups


def _standing(group: RunGroup, metrics: list[str]) -> tuple[int, float]:
    """Groups are ranked only against those with the same best metric."""
    mean = group.spread(Score("", group.metric, is_of_best=True)).mean
    return BestScores.of(group.scored_runs[0]).sort_key(mean, metrics)


def _labels(runs: list[RunRecords]) -> list[str]:
    """Name each run's group by the settings that tell it from the others, if those are few."""
    columns = chosen_columns(runs)
    columns.pop("seed", None)
    if not 0 < len(columns) <= _MOST_SETTINGS_IN_A_LABEL:
        return [f"{run.path} and its other seeds" for run in runs]
    texts = {name: short_texts(name, values) for name, values in columns.items()}
    return [", ".join(f"{name} {texts[name][i]}" for name in texts) for i in range(len(runs))]

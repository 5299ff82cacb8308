"""The values in the columns of `ringdance runs`."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ringdance.registry.standard_scores import USUAL_SCORES, score_title
from ringdance.runs.best_scores import (
    BestScores,
    best_metrics,
    is_percent,
)
from ringdance.runs.records import RunRecords

PREFIXES = {"val": "best", "test": "test"}
"""Of the columns with best.pt's scores, by their split."""


class Column(NamedTuple):
    """One value for each run. CSV has the `name` and the `values`, and the table the other two."""

    name: str
    values: list[Any]
    title: str
    texts: list[str]
    highest_first: bool = False


def _column(
    name: str,
    title: str,
    values: list[Any],
    show: Callable[[Any], str] = str,
    is_score: bool = False,
) -> Column:
    texts = ["-" if value is None else show(value) for value in values]
    return Column(name, values, title, texts, highest_first=is_score)


def usual_columns(runs: Sequence[RunRecords], best_top1: Column) -> list[Column]:
    """The columns with which the CSV begins."""
    epochs_done = [run.epochs_done for run in runs]
    changed = [datetime.fromtimestamp(run.changed_at).astimezone() for run in runs]
    return [
        _column("run", "run", [str(run.path) for run in runs]),
        _column("status", "status", [run.status for run in runs]),
        Column("epochs_done", epochs_done, "epochs", [run.progress for run in runs]),
        best_top1,
        _column("arch", "network", [run.network for run in runs]),
        _column("dataset", "data", [run.settings.get("dataset") for run in runs]),
        _column("changed", "changed", changed, "{:%Y-%m-%d %H:%M}".format),
    ]


def best_columns(runs: Sequence[RunRecords], bests: Sequence[BestScores]) -> dict[str, Column]:
    """The scores of each run's best.pt, with one column for each metric and split."""
    columns, falling = {}, _better_when_lower(bests)
    for split, prefix in PREFIXES.items():
        names = ["top1", *best_metrics(runs)] if split == "val" else []
        names += [name for best in bests for name in getattr(best, split)]
        for name in dict.fromkeys(names):
            values = [best.score(split, name) for best in bests]
            show = "{:.2f}%" if is_percent(name, runs) else "{:.4g}"
            title = f"{prefix} {score_title(name)}"
            column = _column(f"{prefix}_{name}", title, values, show.format, name not in falling)
            columns[column.name] = column
    return columns


def interval_columns(bests: Sequence[BestScores]) -> list[Column]:
    """Each run's best metric by name, and the ends of its interval."""
    columns = [_column("best_metric", "", [best.metric for best in bests])]
    for split, prefix in PREFIXES.items():
        if any(split in best.intervals for best in bests):
            lows, highs = zip(*(b.intervals.get(split, (None, None)) for b in bests), strict=True)
            columns.append(_column(f"{prefix}_interval_low", "", list(lows)))
            columns.append(_column(f"{prefix}_interval_high", "", list(highs)))
    return columns


def _better_when_lower(bests: Sequence[BestScores]) -> set[str]:
    return {"loss", *(best.metric for best in bests if best.lower_is_better)}


def score_columns(runs: Sequence[RunRecords], bests: Sequence[BestScores]) -> list[Column]:
    """The scores of each run's latest validation."""
    columns, falling = [], _better_when_lower(bests)
    for section, prefix, always in (("val", "", USUAL_SCORES), ("val_tta", "tta_", ())):
        of_runs = [run.last_scores(section) for run in runs]
        found = [name for scores in of_runs for name in scores]
        for name in dict.fromkeys([*always, *found]):
            values = [scores.get(name) for scores in of_runs]
            rises = name not in falling
            columns.append(
                _column(f"{section}_{name}", prefix + name, values, "{:.4g}".format, rises)
            )
    return columns


def speed_columns(runs: Sequence[RunRecords]) -> list[Column]:
    """The training speed of the runs that have ended."""
    speeds = [run.summary.get("images_per_second") for run in runs]
    return [_column("images_per_second", "images_per_second", speeds, "{:.0f}".format, True)]

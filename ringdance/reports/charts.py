"""The curves of one or more runs, as SVG. It needs matplotlib."""

import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ringdance.registry.standard_scores import (
    CLASS_SCORES,
    SET_SCORES,
    is_search_percent,
    score_title,
)
from ringdance.reports.groups import COLOURS, GREY, RunGroup, group_runs
from ringdance.runs.best_scores import STANDARD_SCORES, is_informative, is_percent
from ringdance.runs.records import Record, RunRecords

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_FURTHER_CHARTS = 24
"""Of users' metrics and callbacks' values together. A callback may log one value for each class."""
_MOST_POINTS = 500
_MOST_MARKED_POINTS = 30
_MOST_GROUPS_WITH_BOTH_CURVES = 3
# A line has exploded if its peak is so many times that of the others.
_LOSS_EXPLOSION_FACTOR = 10
_EXPLOSION_FACTOR = 100
_LOG_SCALE_RATIO = 20


class Chart(NamedTuple):
    """One value of the records, at their top or in `section`, multiplied by `factor`.

    With `of_both`, `key` is drawn for training and validation.
    """

    title: str
    key: str
    of_both: bool = False
    factor: float = 1
    section: str | None = None


class Curve(NamedTuple):
    """The mean of some runs' values. `std` is NaN at the epochs that only one run has reached."""

    epochs: np.ndarray
    mean: np.ndarray
    std: np.ndarray


@dataclass(eq=False)
class _Line:
    curve: Curve
    style: str
    colour: str


_SCORE_CHARTS = (
    Chart("Loss", "loss", of_both=True),
    Chart("Top-1, %", "top1", of_both=True),
    Chart("Top-5, %", "top5", of_both=True),
)
_CLASS_CHARTS = tuple(
    Chart(f"Validation {score_title(name)}, %", name, section="val")
    for name in (*CLASS_SCORES, *SET_SCORES)
)
_LEARNING_RATE = Chart("Learning rate", "lr")
_GRADIENT_NORM = Chart("Gradient norm, before clipping", "grad_norm")
_SPEED_CHARTS = (
    Chart("Images per second", "images_per_second"),
    Chart("Waiting for data, %", "data_wait_fraction", factor=100),
)


def colour(number: int) -> str:
    """Return the colour of the group with this number."""
    return COLOURS[number % len(COLOURS)]


def draw_charts(runs: Sequence[RunRecords]) -> list[tuple[str, bytes]]:
    """Return each chart's title and picture. The page has the legend, so no name is drawn."""
    groups = group_runs(runs)
    charts = [each for each in _SCORE_CHARTS if any(is_informative(each.key, run) for run in runs)]
    if not draws_both_curves(groups):
        charts = [
            Chart(f"{split} {chart.title.lower()}", chart.key, section=section)
            for split, section in (("Validation", "val"), ("Training", "train"))
            for chart in charts
        ]
    for chart in _CLASS_CHARTS:
        if is_percent(chart.key, runs) and any(_points(run, chart) for run in runs):
            charts.append(chart)
    for name in _search_percents(runs):
        charts.append(Chart(f"Validation {score_title(name)}, %", name, section="val"))
    charts += further_charts(runs)[:MOST_FURTHER_CHARTS]
    charts.append(_LEARNING_RATE)
    if any(_points(run, _GRADIENT_NORM) for run in runs):  # Older runs lack it.
        charts.append(_GRADIENT_NORM)
    return [(chart.title, _draw(chart, groups)) for chart in (*charts, *_SPEED_CHARTS)]


def _search_percents(runs: Sequence[RunRecords]) -> list[str]:
    searching = [run for run in runs if run.settings.get("open_set")]
    names = (name for run in searching for name in run.last_scores())
    return list(dict.fromkeys(filter(is_search_percent, names)))


def draws_both_curves(groups: Sequence[RunGroup]) -> bool:
    """Tell whether the groups are few enough for training and validation to share a chart."""
    return len(groups) <= _MOST_GROUPS_WITH_BOTH_CURVES


def further_charts(runs: Sequence[RunRecords]) -> list[Chart]:
    """List the charts of further metrics, and then those of what callbacks have logged."""
    metrics: dict[str, Chart] = {}
    logged: dict[str, Chart] = {}
    for run in runs:
        for record in run.records:
            for name in record.get("val", {}):
                metrics[name] = Chart(f"Validation {name}", name, section="val")
            for name in record.get("logged", {}):
                logged[name] = Chart(f"Logged {name}", name, section="logged")
    usual = ["loss", "count", "correct1"]
    usual += [name for name in STANDARD_SCORES if is_percent(name, runs)]
    usual += _search_percents(runs)
    return [chart for name, chart in metrics.items() if name not in usual] + list(logged.values())


def mean_curve(runs: Sequence[RunRecords], chart: Chart) -> Curve | None:
    """Average the runs at each epoch that they have reached. None if they lack the value.

    The epochs are those of the run that has come furthest. A run that logs at other steps is
    interpolated.
    """
    lines = [np.array(points).T for points in (_points(run, chart) for run in runs) if points]
    if not lines:
        return None
    epochs = max((line[0] for line in lines), key=lambda epochs: (epochs[-1], len(epochs)))
    stride = math.ceil(len(epochs) / _MOST_POINTS)
    epochs = epochs[::-stride][::-1]  # Counted from the end, so that the last point stays.
    values = np.array([np.interp(epochs, x, y, left=np.nan, right=np.nan) for x, y in lines])
    has_several = (~np.isnan(values)).sum(0) > 1
    std = np.full(len(epochs), np.nan)
    with np.errstate(over="ignore"):  # A run that diverges logs huge numbers.
        std[has_several] = np.nanstd(values[:, has_several], axis=0, ddof=1)
        return Curve(epochs, np.nanmean(values, axis=0), std)


def _points(run: RunRecords, chart: Chart) -> list[tuple[float, float]]:
    if chart.section != "logged" and not is_informative(chart.key, run):
        return []
    points = {}
    for record in _records_for(run, chart):
        values = record.get(chart.section, {}) if chart.section else record
        value = values.get(chart.key)
        if record.get("epoch") and value is not None and math.isfinite(value):
            points[record["epoch"]] = value * chart.factor
    return sorted(points.items())


def _records_for(run: RunRecords, chart: Chart) -> list[Record]:
    """An epoch's mean lags behind its last steps, so the two kinds of record are not mixed."""
    epochs = run.epochs
    if chart.section == "train" and len(epochs) > 1:
        return epochs
    if chart == _GRADIENT_NORM and len(epochs) > 1:
        steps = [record for record in run.records if record["kind"] == "step"]
        return max(steps, epochs, key=len)  # The finer of the two, where spikes show.
    return run.records


def _draw(chart: Chart, groups: Sequence[RunGroup]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6, 3), layout="constrained")
    axes = figure.subplots()
    lines = _lines(chart, groups)
    exploded = _exploded(chart, lines)
    ordinary = [line for line in lines if line not in exploded]
    for line in ordinary:
        _plot_mean(axes, line, may_mark=draws_both_curves(groups))
        _plot_band(axes, line)
    if ordinary:
        _fit_vertical_axis(axes, chart, [line.curve for line in ordinary])
    for line in exploded:  # After the axis is fixed, so that they run off its top.
        _plot_mean(axes, line, may_mark=False)
        lowest = float(line.curve.mean.min())
        axes.set_ylim(top=max(axes.get_ylim()[1], 1.1 * lowest))  # A part of it stays in view.
    axes.set_xlabel("epoch")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _lines(chart: Chart, groups: Sequence[RunGroup]) -> list[_Line]:
    styles = {chart: "-"}
    if chart.of_both:
        styles = {chart._replace(section="train"): "--", chart._replace(section="val"): "-"}
    lines = []
    for group in reversed(groups):  # The first group lies on top.
        for part, style in styles.items():
            curve = mean_curve(group.runs, part)
            if curve:
                lines.append(_Line(curve, style, group.colour))
    return lines


def _exploded(chart: Chart, lines: list[_Line]) -> list[_Line]:
    """Find the lines that shoot up from among the others, as when a run diverges.

    They would press all others flat. A line that is always high is no such case.
    """
    if not lines or chart in (_LEARNING_RATE, *_SPEED_CHARTS) or _is_percent(chart):
        return []
    usual_peak = statistics.median_low(abs(line.curve.mean).max() for line in lines)
    factor = _LOSS_EXPLOSION_FACTOR if chart.key == "loss" else _EXPLOSION_FACTOR
    limit = factor * usual_peak
    if not limit:
        return []
    return [line for line in lines if line.curve.mean.min() <= limit < line.curve.mean.max()]


def _is_percent(chart: Chart) -> bool:
    is_top_score = chart.section != "logged" and chart.key in ("top1", "top5")
    return is_top_score or chart in _CLASS_CHARTS


def _plot_mean(axes: "Axes", line: _Line, may_mark: bool) -> None:
    epochs, mean, _ = line.curve
    is_point = len(epochs) == 1  # Which no line would show.
    is_marked = is_point or (may_mark and len(epochs) < _MOST_MARKED_POINTS)
    marker = "." if is_marked else ""
    width = 0.8 if line.colour == GREY else 1.5
    axes.plot(epochs, mean, line.style, color=line.colour, linewidth=width, marker=marker)


def _plot_band(axes: "Axes", line: _Line) -> None:
    epochs, mean, std = line.curve
    if line.colour == GREY or np.isnan(std).all():
        return
    low, high = mean - std, mean + std
    if len(epochs) == 1:
        axes.vlines(epochs, low, high, color=line.colour, alpha=0.3, linewidth=4)
    else:
        axes.fill_between(epochs, low, high, color=line.colour, alpha=0.12, linewidth=0)


def _fit_vertical_axis(axes: "Axes", chart: Chart, curves: list[Curve]) -> None:
    peaks = [float(curve.mean.max()) for curve in curves]
    lowest = min(float(curve.mean.min()) for curve in curves)
    bottom, top = axes.get_ylim()
    spans_decades = 0 < _LOG_SCALE_RATIO * min(peaks) < max(peaks)
    if _is_percent(chart):
        bottom, top = max(bottom, -0.5), min(top, 100.5)
    elif chart in (_LEARNING_RATE, _GRADIENT_NORM) and spans_decades:
        axes.set_yscale("log")
        # A learning rate falls to zero, which is endlessly far down.
        bottom, top = max(lowest, min(peaks) / 50) / 1.5, max(peaks) * 1.5
    elif chart in (_LEARNING_RATE, _GRADIENT_NORM, *_SPEED_CHARTS):
        bottom = 0
    axes.set_ylim(bottom, top)

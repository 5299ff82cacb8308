"""The curves of one or more runs, as SVG. It needs matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from ringdance.runs.records import Record, RunRecords

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MOST_POINTS = 500


class Chart(NamedTuple):
    """With `of_both`, `key` is drawn for training and validation."""

    title: str
    key: str
    of_both: bool = False
    factor: float = 1


_CHARTS = (
    Chart("Loss", "loss", of_both=True),
    Chart("Top-1, %", "top1", of_both=True),
    Chart("Top-5, %", "top5", of_both=True),
    Chart("Learning rate", "lr"),
    Chart("Images per second", "images_per_second"),
    Chart("Waiting for data, %", "data_wait_fraction", factor=100),
)


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def draw_charts(runs: Sequence[RunRecords]) -> list[tuple[str, bytes]]:
    """Each chart's title and picture. The page has the legend, so no name is drawn."""
    return [(chart.title, _draw(chart, runs)) for chart in _CHARTS]


def _points(records: list[Record], section: str | None, chart: Chart) -> list[tuple[float, float]]:
    values = [
        (r.get("epoch"), (r.get(section, {}) if section else r).get(chart.key)) for r in records
    ]
    known = [(at, value * chart.factor) for at, value in values if at and value is not None]
    return known[:: -math.ceil(len(known) / _MOST_POINTS) or 1][::-1]  # The last one stays.


def _draw(chart: Chart, runs: Sequence[RunRecords]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6, 3), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        lines = [(run.records, None, "-")]
        if chart.of_both:
            # An epoch's mean lags behind its last steps, so the two kinds are not mixed.
            training = run.epochs if len(run.epochs) > 1 else run.records
            lines = [(training, "train", "--"), (run.epochs, "val", "-")]  # type: ignore[list-item]
        for records, section, style in lines:
            if points := _points(records, section, chart):
                marker = "." if len(points) < 30 else ""
                axes.plot(*zip(*points, strict=True), style, color=colour(number), marker=marker)
    axes.set_xlabel("epoch")
    axes.set_xlim(left=0)
    if not chart.of_both:
        axes.set_ylim(bottom=0)
    elif chart.key != "loss":
        axes.set_ylim(top=min(axes.get_ylim()[1], 100.5))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()

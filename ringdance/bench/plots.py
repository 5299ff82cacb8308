"""Plots a benchmark's results. It needs matplotlib."""

from typing import Any, BinaryIO

from ringdance.bench.results import PARTS


def draw(results: dict[str, Any], file: BinaryIO) -> None:
    """Write a PNG image to `file`, with one panel for each kind of result."""
    from matplotlib.figure import Figure

    panels = []
    if results["training"]:
        panels += [_speed, _step_parts]
    if results["input"]:
        panels.append(_input)
    if results["projection"]:
        panels.append(_projection)
    figure = Figure(figsize=(4.2 * len(panels), 3.6), layout="constrained")
    (row_of_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for panel, axes in zip(panels, row_of_axes, strict=True):
        panel(axes, results)
        axes.set_ylim(bottom=0)
    figure.savefig(file, format="png", dpi=110)


def _column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row[name] for row in rows]


def _speed(axes: Any, results: dict[str, Any]) -> None:
    rows = results["training"]
    ranks = _column(rows, "ranks")
    ideal = [row["images_per_second"] / row["efficiency"] for row in rows]
    axes.plot(ranks, _column(rows, "images_per_second"), "o-", label="measured")
    axes.plot(ranks, ideal, ":", color="grey", label="perfect scaling")
    axes.set(title="Training", xlabel="ranks", ylabel="images/s", xticks=ranks)
    axes.legend()


def _step_parts(axes: Any, results: dict[str, Any]) -> None:
    rows = results["training"]
    below = [0.0] * len(rows)
    for part in PARTS:
        heights = [1000 * seconds for seconds in _column(rows, f"{part}_seconds")]
        axes.bar([str(row["ranks"]) for row in rows], heights, bottom=below, label=part)
        below = [lower + height for lower, height in zip(below, heights, strict=True)]
    axes.set(title="A step", xlabel="ranks", ylabel="ms", ylim=(0, 1.4 * max(below)))
    axes.legend()


def _input(axes: Any, results: dict[str, Any]) -> None:
    workers = _column(results["input"], "workers")
    axes.plot(workers, _column(results["input"], "images_per_second"), "o-")
    axes.set(title="Input alone", xlabel="workers", ylabel="images/s", xticks=workers)


def _projection(axes: Any, results: dict[str, Any]) -> None:
    rows = results["projection"]["steps"]
    axes.plot([str(row["ranks"]) for row in rows], [100 * row["efficiency"] for row in rows], "--")
    axes.set(
        title="Projection, not measured", xlabel="ranks", ylabel="efficiency, %", ylim=(0, 105)
    )

"""A benchmark's results as one document, and as tables. docs/benchmarking.md has the format."""

from typing import Any

from ringdance.bench.advice import advise
from ringdance.bench.projection import RANKS, fit_link, project
from ringdance.data.pixels.frames import Frame

FORMAT_VERSION = 1
PARTS = ("data", "compute", "communication")
Row = dict[str, Any]


def collect(training: list[Row], inputs: list[Row]) -> Row:
    """Combine the measurements into the document that is saved as JSON.

    The rows must be in ascending order. Scaling efficiency is relative to the first row of
    `training`, which has the fewest ranks.
    """
    first = (training or inputs)[0]
    per_rank = [row["images_per_second"] / row["ranks"] for row in training]
    rated = [
        row | {"efficiency": own / per_rank[0]} for row, own in zip(training, per_rank, strict=True)
    ]
    shared = {name: first[name] for name in ("device", "settings", "versions")}
    advice = advise(training[-1]) if training else None
    return {
        "format_version": FORMAT_VERSION,
        **shared,
        "training": [_without(row, shared) for row in rated],
        "input": [_without(row, shared) for row in inputs],
        "projection": _projection(rated[-1]) if training else None,
        "advice": advice._asdict() if advice else None,
    }


def _without(row: Row, shared: Row) -> Row:
    return {name: value for name, value in row.items() if name not in shared}


def _projection(row: Row) -> Row | None:
    """Start from the measured step of `row`, and add what the model adds for further ranks.

    The model alone knows nothing of ranks that compete for a host, or that wait for each other.
    """
    larger = [ranks for ranks in RANKS if ranks > row["ranks"]]
    if row["ranks"] <= 1 or not larger:
        return None
    link = fit_link(row["allreduce_seconds"], row["wire_seconds"], row["ranks"])
    if link is None:
        return None
    bucket_bytes = row["settings"]["bucket_mb"] * 2**20
    job = (row["compute_seconds"], row["gradient_bytes"], bucket_bytes, row["data_seconds"])
    as_measured, *modelled = project(link, *job, ranks=[row["ranks"], *larger])
    steps = []
    for step in modelled:
        seconds = row["step_seconds"] + step["step_seconds"] - as_measured["step_seconds"]
        efficiency = row["efficiency"] * row["step_seconds"] / seconds
        steps.append(step | {"step_seconds": seconds, "efficiency": efficiency})
    return {"fitted_on_ranks": row["ranks"], **link._asdict(), "steps": steps}


def describe(results: Row) -> str:
    """Format the document from `collect` as tables for the console."""
    settings = results["settings"]
    size = Frame(settings["image_size"], settings.get("image_width") or settings["image_size"])
    lines = [
        f"{settings['arch']} at {size} px on {settings['dataset']} data, "
        f"{settings['precision']}, {settings['strategy']}, on {results['device']}"
    ]
    if results["training"]:
        lines += ["", *_training_table(results["training"])]
    if results["input"]:
        lines += ["", *_input_table(results["input"])]
    if results["projection"]:
        lines += ["", *_projection_table(results["projection"])]
    if results.get("advice"):
        lines += ["", "For this link, use {flags}, {reason}.".format(**results["advice"])]
    return "\n".join(lines)


def _training_table(rows: list[Row]) -> list[str]:
    headings = ["ranks", "batch", "images/s", "step ms", *PARTS, "peak MiB", "efficiency"]
    return [_line(headings), *(_line(_training_cells(row)) for row in rows)]


def _input_table(rows: list[Row]) -> list[str]:
    lines = ["The input pipeline alone, on one rank:", _line(["workers", "images/s"])]
    for row in rows:
        lines.append(_line([row["workers"], f"{row['images_per_second']:,.0f}"]))
    if not rows[0]["uses_workers"]:
        lines.append("These images lie on the device, so workers have no part in it.")
    return lines


def _projection_table(projection: Row) -> list[str]:
    lines = [
        f"Projection, not measured: the step of {projection['fitted_on_ranks']} ranks above, with "
        f"a longer allreduce at their {1e6 * projection['latency_seconds']:,.0f} us and "
        f"{projection['bytes_per_second'] / 1e9:.3g} GB/s.",
        _line(["ranks", "step ms", "efficiency"]),
    ]
    for row in projection["steps"]:
        step_ms = 1000 * row["step_seconds"]
        lines.append(_line([row["ranks"], f"{step_ms:,.1f}", f"{row['efficiency']:.0%}"]))
    return lines


def _training_cells(row: Row) -> list[object]:
    seconds = [row[f"{part}_seconds"] for part in ("step", *PARTS)]
    times = [f"{1000 * each:,.1f}" for each in seconds]
    peak = row.get("peak_gpu_mib", row["peak_host_mib"])
    speed, efficiency = f"{row['images_per_second']:,.1f}", f"{row['efficiency']:.0%}"
    return [row["ranks"], row["global_batch_size"], speed, *times, f"{peak:,.0f}", efficiency]


def _line(cells: list[Any]) -> str:
    widths = (7, 10, 11, 10, 9, 10, 15, 10, 12)
    return "".join(f"{cell:>{width + 1}}" for cell, width in zip(cells, widths, strict=False))

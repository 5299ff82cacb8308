"""What summary.json holds."""

import contextlib
import importlib.metadata
import math
import platform
from collections.abc import Mapping
from typing import Any

import ringdance
from ringdance.config.settings import Settings
from ringdance.objectives.intervals import wilson_interval
from ringdance.runs.progress import Progress
from ringdance.runs.scores import Best, Criterion, Scores
from ringdance.training.closing import closing_line, score_warnings
from ringdance.training.opening import opening_lines
from ringdance.training.train_metrics import MetricSums

__all__ = ["closing_line", "opening_lines", "summarise", "versions"]

FORMAT_VERSION = 1


def versions() -> dict[str, str]:
    """Return the versions of Python, ringdance and those main libraries that are installed."""
    found = {"ringdance": ringdance.__version__, "python": platform.python_version()}
    for package in ("torch", "torchvision", "horovod", "mpi4py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def summarise(
    status: str,
    settings: Settings,
    progress: Progress,
    tally: MetricSums,
    skipped_steps: int,
    ranks: int,
) -> dict[str, Any]:
    """Return the content of summary.json, without the entries of a test split."""
    best, warnings = progress.best, []
    if best and status == "finished":
        warnings = score_warnings(best, settings.multi_label)
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "world_size": ranks,
        "global_batch_size": progress.global_batch_size,
        "peak_lr": settings.peak_lr,
        "steps": progress.step,
        "skipped_steps": skipped_steps,
        "epochs": progress.epochs_done,
        "train_seconds": tally.seconds,
        **tally.speed(),
        "best_top1": progress.best_top1,
        "val": progress.val.as_dict() if progress.val else None,
        **({"val_tta": progress.val_tta.as_dict()} if progress.val_tta else {}),
        "best": _best_entry(best) if best else None,
        "warnings": warnings,
        "versions": versions(),
    }


def _best_entry(best: Best) -> dict[str, Any]:
    return {
        "metric": best.criterion.metric,
        "value": best.value,
        "lower_is_better": best.criterion.lower_is_better,
        "interval": _interval(best.val, best.criterion),
        "epoch": best.epoch,
        "val": best.val.as_dict(),
    }


def _interval(scores: Scores, criterion: Criterion) -> list[float] | None:
    interval = scores.intervals.get(criterion.metric)
    if not interval and criterion.metric == "top1" and scores.count:  # From an earlier release.
        interval = wilson_interval(scores.top1, scores.count)
    return list(interval) if interval else None


def entries_of_test(scores: Scores, criterion: Criterion) -> dict[str, Any]:
    """Return what summary.json says of the test split."""
    return {"test": scores.as_dict(), "test_interval": _interval(scores, criterion)}


def stored_entries_of_test(summary: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the same from an earlier `summary`, or nothing if that is of another model."""
    stored_best, scores = summary.get("best") or {}, summary.get("test")
    if not (scores and progress.best and "count" in scores):
        return {}
    if (summary.get("steps"), stored_best.get("epoch")) != (progress.step, progress.best.epoch):
        return {}
    numbers = {name: math.nan if value is None else value for name, value in scores.items()}
    return {"test": numbers, "test_interval": summary.get("test_interval")}

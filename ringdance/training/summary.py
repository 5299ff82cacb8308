"""What a run says of itself: the lines at its start, and summary.json at its end."""

import contextlib
import importlib.metadata
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import ringdance
from ringdance.config.settings import Settings
from ringdance.data.batches import Batches
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Loader
from ringdance.data.order import BatchPlan
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Group, ShardedLinear
from ringdance.runs.progress import Progress
from ringdance.runtime.stop import ASKED_BY_CALLBACK
from ringdance.strategies.transport import transport_line
from ringdance.training.data_lines import data_rows
from ringdance.training.plan import RunPlan
from ringdance.training.step import TrainStep
from ringdance.training.train_metrics import MetricSums
from ringdance.utils import printable

FORMAT_VERSION = 1


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def opening_lines(
    start: RunPlan,
    batches: Batches,
    strategy: TrainStep,
    group: Group,
    folder: Path | None,
    source: Path | None,
    evaluate: bool = False,
) -> str:
    """Describe a run that is about to begin. `source` is the checkpoint that it resumes from."""
    settings, data = start.resolved.settings, batches.data
    rows = []
    if folder:
        rows.append(("run", str(folder)))
    if start.checkpoint:
        ranks = len(start.checkpoint.get("ranks", ())) or group.size
        moved = f", saved on {_count(ranks, 'rank')}" if ranks != group.size else ""
        rows.append(("resumed", f"{source} at step {start.progress.step}{moved}"))
    rows += data_rows(settings, data)
    if batches.loader:
        rows.append(("input", _input_line(start, batches.loader)))
    rows.append(("model", _model_line(settings, strategy)))
    if strategy.head:
        rows.append(("head", _head_line(strategy.head)))
    hardware = f"{strategy.device.type}, {_count(torch.get_num_threads(), 'thread')} each"
    rows.append(("ranks", f"{group.size} ({group.description}) on {hardware}"))
    if group.size > 1 and not evaluate:
        line = transport_line(settings, strategy.strategy, group, strategy.device)
        rows.append(("transport", line))
    if not evaluate:
        rows += _training_rows(start, batches.plan, strategy)
        rows += _loss_rows(settings, strategy)
    rows += [("note", note) for note in (*data.notes, *start.notes, *start.resolved.notes)]
    return "\n".join(f"{label:<9} {printable(text)}" for label, text in rows)


def _model_line(settings: Settings, step: TrainStep) -> str:
    parameter_count = sum(parameter.numel() for parameter in step.model.parameters())
    head = step.head
    if head:  # The whole classifier counts, in place of this rank's shard.
        parameter_count += head.out_features * (head.in_features + (head.bias is not None))
        parameter_count -= sum(parameter.numel() for parameter in head.parameters())
    return (
        f"{settings.arch} at {settings.image_size} px, {parameter_count:,} parameters, "
        f"{settings.precision}{', compiled' if step.is_compiled else ''}"
    )


def _head_line(head: ShardedLinear) -> str:
    layout = head.layout
    return (
        f"{_count(layout.shards.size, 'shard')} by {'class' if layout.by_class else 'feature'}, "
        f"{_count(layout.replicas.size, 'replica')}, {head.weight.nbytes / 2**20:,.1f} MiB of "
        "weights on each rank"
    )


def _input_line(start: RunPlan, loader: Loader | DatasetLoader) -> str:
    steps = start.preprocessing
    if loader.tensor_shape:
        return (
            f"{loader.engine.description}; tensors of {' x '.join(map(str, loader.tensor_shape))} "
            "go to the network as they are, with no resizing, flipping or normalisation"
        )
    return (
        f"{loader.engine.description}; validation resizes to {steps.resize or steps.image_size} "
        f"({steps.interpolation}) and cuts out {steps.image_size}"
    )


def _training_rows(start: RunPlan, plan: BatchPlan, step: TrainStep) -> list[tuple[str, str]]:
    settings, pass_size = start.resolved.settings, " or ".join(map(str, plan.pass_sizes))
    rows = [
        (
            "batch",
            f"global batch {plan.global_size} = {_count(plan.ranks, 'rank')} x "
            f"{_count(plan.passes, 'pass', 'es')} x {pass_size} per pass",
        ),
        ("rate", f"peak lr {settings.peak_lr:g} ({start.resolved.rate_rule})"),
        (
            "schedule",
            f"recipe {settings.recipe}: {settings.optimizer}, {settings.schedule}, "
            f"{_count(settings.epochs, 'epoch')} of "
            f"{_count(start.progress.steps_per_epoch, 'step')}, warm-up {settings.warmup_epochs:g}",
        ),
    ]
    if not step.optimizer.spec.built_in:
        rows.append(("optimizer", _optimizer_line(step.optimizer, settings)))
    strategy_line = step.strategy.describe()
    if strategy_line:
        rows.append(("strategy", strategy_line))
    if settings.warmup_epochs >= settings.epochs:
        rows.append(("note", "the warm-up outlasts the run, so the rate stays below its peak"))
    return rows


def _optimizer_line(optimizer: Optimizer, settings: Settings) -> str:
    """A user's optimizer, with the values of all the settings that reach it."""
    names = [name for name in optimizer.own_values if name != "peak_lr"]
    values = [f"{name} {getattr(settings, name)}" for name in names]
    return ", ".join([type(optimizer.main).__name__, *values])


def _loss_rows(settings: Settings, step: TrainStep) -> list[tuple[str, str]]:
    if settings.loss == "cross_entropy":
        return []
    rows = [("loss", settings.loss)]
    if settings.label_smoothing and "label_smoothing" not in step.loss.asks_for:
        unused = f"--label-smoothing {settings.label_smoothing:g} is not applied"
        rows.append(("note", f"{unused}, since this loss has its own value or takes none"))
    return rows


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
    """Return the content of summary.json."""
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "world_size": ranks,
        "global_batch_size": settings.global_batch_size,
        "peak_lr": settings.peak_lr,
        "steps": progress.step,
        "skipped_steps": skipped_steps,
        "epochs": progress.epochs_done,
        "train_seconds": tally.seconds,
        **tally.speed(),
        "best_top1": progress.best_top1,
        "val": progress.val.as_dict() if progress.val else None,
        **({"val_tta": progress.val_tta.as_dict()} if progress.val_tta else {}),
        "versions": versions(),
    }


def closing_line(
    summary: dict[str, Any],
    reached_accuracy: bool,
    first: Progress,
    folder: Path,
    cause: str | None = None,
    plugins: Sequence[str] = (),
) -> str:
    """Say how the run has ended and how to go on. `first` is where this call began."""
    parts = [f"{summary['status']} at step {summary['steps']}"]
    if summary["status"] == "interrupted":
        parts = [f"interrupted by {cause}", f"saved at step {summary['steps']}"]
    elif summary["status"] == "stopped" and cause == ASKED_BY_CALLBACK:
        parts = [f"stopped by {cause} at step {summary['steps']}"]
    elif summary["steps"] == first.step:
        parts.append("nothing was left to train")
    if reached_accuracy:
        parts.append("--desired-acc is reached")
    if summary["best_top1"] is not None:
        parts.append(f"best top-1 {summary['best_top1']:.2f}%")
    if "val_tta" in summary:
        parts.append(f"last top-1 with test-time augmentation {summary['val_tta']['top1']:.2f}%")
    if summary["skipped_steps"]:
        parts.append(f"{_count(summary['skipped_steps'], 'step')} skipped for overflow or NaN")
    where = f"Results: {folder}"
    if summary["status"] != "finished":
        where = f"Go on with --resume {shlex.quote(str(folder))}"
        where += "".join(f" --plugin {module}" for module in plugins)
    return printable(f"{', '.join(parts)}. {where}")

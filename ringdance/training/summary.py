"""What a run says of itself: the lines at its start, and summary.json at its end."""

import contextlib
import importlib.metadata
import platform
import shlex
from pathlib import Path
from typing import Any

import torch

import ringdance
from ringdance.config.settings import Settings
from ringdance.data.batches import Batches
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Loader
from ringdance.data.order import BatchPlan
from ringdance.parallel import Group, ShardedLinear
from ringdance.runs.progress import Progress
from ringdance.runtime.stop import ASKED_BY_CALLBACK
from ringdance.strategies.powersgd import start_epoch
from ringdance.strategies.transport import transport_line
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
    settings, data = start.resolved.settings, batches.data
    parameter_count = sum(parameter.numel() for parameter in strategy.model.parameters())
    if head := strategy.head:
        parameter_count += head.out_features * (head.in_features + (head.bias is not None))
        parameter_count -= sum(parameter.numel() for parameter in head.parameters())
    rows = [("run", str(folder))] if folder else []
    if start.checkpoint:
        ranks = len(start.checkpoint.get("ranks", ())) or group.size
        moved = f", saved on {_count(ranks, 'rank')}" if ranks != group.size else ""
        rows.append(("resumed", f"{source} at step {start.progress.step}{moved}"))
    place = settings.data or settings.train_dir or settings.val_dir
    counts = f"{len(data.train):,} training and " if len(data.train) else ""
    counts += f"{len(data.val):,} validation images, {len(data.classes):,} classes"
    threads = f"{_count(torch.get_num_threads(), 'thread')} each"
    rows += [
        ("data", f"{data.name}{f' in {place}' if place else ''}: {counts}"),
        *([("input", _input_line(start, batches.loader))] if batches.loader else []),
        (
            "model",
            f"{settings.arch} at {settings.image_size} px, {parameter_count:,} parameters, "
            f"{settings.precision}{', compiled' if strategy.is_compiled else ''}",
        ),
        *([("head", _head_line(head))] if head else []),
        ("ranks", f"{group.size} ({group.description}) on {strategy.device.type}, {threads}"),
    ]
    if group.size > 1 and not evaluate:
        line = transport_line(settings, strategy.strategy, group, strategy.device)
        rows.append(("transport", line))
    rows += [
        *([] if evaluate else _training_rows(start, batches.plan)),
        *([] if evaluate else _loss_rows(settings, strategy)),
        *(("note", note) for note in (*data.notes, *start.notes, *start.resolved.notes)),
    ]
    return "\n".join(f"{label:<9} {printable(text)}" for label, text in rows)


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


def _training_rows(start: RunPlan, plan: BatchPlan) -> list[tuple[str, str]]:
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
    if settings.strategy != "allreduce" or settings.step_in_backward:
        rows.append(("strategy", _strategy_line(settings)))
    if settings.warmup_epochs >= settings.epochs:
        rows.append(("note", "the warm-up outlasts the run, so the rate stays below its peak"))
    return rows


def _loss_rows(settings: Settings, step: TrainStep) -> list[tuple[str, str]]:
    if settings.loss == "cross_entropy":
        return []
    rows = [("loss", settings.loss)]
    if settings.label_smoothing and "label_smoothing" not in step.loss.asks_for:
        unused = f"--label-smoothing {settings.label_smoothing:g} is not applied"
        rows.append(("note", f"{unused}, since this loss has no argument label_smoothing"))
    return rows


def _strategy_line(settings: Settings) -> str:
    every = settings.gossip_average_every
    exact = f", the exact mean every {_count(every, 'step')}" if every else ""
    return {
        "allreduce": "allreduce, and each bucket steps when its sum arrives",
        "gossip": f"gossip on {settings.topology}, {settings.gossip_order}{exact}",
        "powersgd": f"powersgd of rank {settings.powersgd_rank}, "
        f"from epoch {start_epoch(settings):g} on",
        "zero": "zero: each rank keeps its share of the optimizer's state",
    }[settings.strategy]


def versions() -> dict[str, str]:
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
) -> str:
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
    is_stopped = summary["status"] != "finished"
    where = (
        f"Go on with --resume {shlex.quote(str(folder))}" if is_stopped else f"Results: {folder}"
    )
    return printable(f"{', '.join(parts)}. {where}")

"""The lines with which a run describes itself at its start."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ringdance.config.frames import frame_of
from ringdance.config.settings import Settings
from ringdance.data.batches import Batches
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Loader
from ringdance.data.order import BatchPlan
from ringdance.models import short_name
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Group, ShardedLinear
from ringdance.runs.heads import has_embedding_head, margin_of
from ringdance.strategies.transport import transport_line
from ringdance.training.closing import counted
from ringdance.training.data_lines import data_rows
from ringdance.training.plan import RunPlan
from ringdance.training.step import TrainStep
from ringdance.utils import printable

_BALANCING = {
    "loss": "each image's loss is weighted by its class",
    "sampler": "all classes are drawn equally often",
}


def opening_lines(
    start: RunPlan,
    batches: Batches,
    strategy: TrainStep,
    group: Group,
    folder: Path | None,
    source: Path | None,
    evaluate: bool = False,
    notes: Sequence[str] = (),
) -> str:
    """Describe a run that is about to begin. `source` is the checkpoint that it resumes from."""
    settings, data = start.resolved.settings, batches.data
    rows = []
    if folder:
        rows.append(("run", str(folder)))
    if start.checkpoint:
        ranks = len(start.checkpoint.get("ranks", ())) or group.size
        moved = f", saved on {counted(ranks, 'rank')}" if ranks != group.size else ""
        rows.append(("resumed", f"{source} at step {start.progress.step}{moved}"))
    rows += data_rows(settings, data, trains=not evaluate)
    if batches.loader:
        rows.append(("input", _input_line(start, batches.loader)))
    rows.append(("model", _model_line(settings, strategy)))
    if has_embedding_head(settings):
        rows.append(("embedding", _embedding_line(settings)))
    if strategy.head:
        rows.append(("head", _head_line(strategy.head)))
    hardware = f"{strategy.device.type}, {counted(torch.get_num_threads(), 'thread')} each"
    rows.append(("ranks", f"{group.size} ({group.description}) on {hardware}"))
    if group.size > 1 and not evaluate and settings.probe != "only":
        line = transport_line(settings, strategy.strategy, group, strategy.device)
        rows.append(("transport", line))
    if not evaluate:
        if settings.probe == "only":
            rows.append(("schedule", f"recipe {settings.recipe}: one fit on frozen features"))
        else:
            rows += _training_rows(start, batches.plan, strategy)
        rows += _loss_rows(settings, strategy)
        if settings.class_balance in _BALANCING:
            rows.append(("balance", _BALANCING[settings.class_balance]))
    rows += [("note", note) for note in (*data.notes, *start.notes, *start.resolved.notes, *notes)]
    return "\n".join(f"{label:<9} {printable(text)}" for label, text in rows)


def _model_line(settings: Settings, step: TrainStep) -> str:
    parameter_count = sum(parameter.numel() for parameter in step.model.parameters())
    head = step.head
    if head:  # The whole classifier counts, in place of this rank's shard.
        parameter_count += head.out_features * (head.in_features + (head.bias is not None))
        parameter_count -= sum(parameter.numel() for parameter in head.parameters())
    return (
        f"{short_name(settings.arch)} at {frame_of(settings)} px, {parameter_count:,} parameters, "
        f"{settings.precision}{', compiled' if step.is_compiled else ''}"
    )


def _embedding_line(settings: Settings) -> str:
    size, margin = settings.embedding_size, margin_of(settings)
    line = f"a projection to {counted(size, 'value')}" if size else "the network's own features"
    if margin:
        line += (
            f"; {settings.margin} with the margin {margin.size:g} and the scale {margin.scale:g}"
        )
    return line


def _head_line(head: ShardedLinear) -> str:
    layout = head.layout
    return (
        f"{counted(layout.shards.size, 'shard')} by {'class' if layout.by_class else 'feature'}, "
        f"{counted(layout.replicas.size, 'replica')}, {head.weight.nbytes / 2**20:,.1f} MiB of "
        "weights on each rank"
    )


def _input_line(start: RunPlan, loader: Loader | DatasetLoader) -> str:
    steps = start.preprocessing
    if loader.tensor_shape:
        return (
            f"{loader.engine.description}; tensors of {' x '.join(map(str, loader.tensor_shape))} "
            "go to the network as they are, with no resizing, flipping or normalisation"
        )
    return f"{loader.engine.description}; {steps.summary_line()}"


def _training_rows(start: RunPlan, plan: BatchPlan, step: TrainStep) -> list[tuple[str, str]]:
    settings, pass_size = start.resolved.settings, " or ".join(map(str, plan.pass_sizes))
    rows = [
        (
            "batch",
            f"global batch {plan.global_size} = {counted(plan.ranks, 'rank')} x "
            f"{counted(plan.passes, 'pass', 'es')} x {pass_size} per pass",
        ),
        ("rate", f"peak lr {settings.peak_lr:g} ({start.resolved.rate_rule})"),
        (
            "schedule",
            f"recipe {settings.recipe}: {settings.optimizer}, {settings.schedule}, "
            f"{counted(settings.epochs, 'epoch')} of "
            f"{counted(start.progress.steps_per_epoch, 'step')}, "
            f"warm-up {settings.warmup_epochs:g}{_validation_text(settings)}",
        ),
    ]
    tuning = _tuning_line(settings)
    if tuning:
        rows.append(("tuning", tuning))
    if not step.optimizer.spec.built_in:
        rows.append(("optimizer", _optimizer_line(step.optimizer, settings)))
    strategy_line = step.strategy.describe()
    if strategy_line:
        rows.append(("strategy", strategy_line))
    if settings.warmup_epochs >= settings.epochs:
        rows.append(("note", "the warm-up outlasts the run, so the rate stays below its peak"))
    return rows


def _validation_text(settings: Settings) -> str:
    if settings.val_every == 1:
        return ""
    if settings.val_every >= settings.epochs:
        return ", validation only at the end"
    return f", validation every {settings.val_every:,} epochs"


def _tuning_line(settings: Settings) -> str:
    parts = {
        "a probe comes first": settings.probe == "first",
        "the backbone is frozen": settings.freeze == "backbone",
        f"only the last {counted(settings.tune_blocks, 'block')}": settings.tune_blocks > 0,
        f"layer decay {settings.layer_decay:g}": settings.layer_decay != 1,
        f"drop path {settings.drop_path:g}": settings.drop_path > 0,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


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

"""What rank 0 decides before a run begins: the data, the settings and the position."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

import models
from parallel import Group
from ringdance.data.augment import Preprocessing
from ringdance.data.images import ImageData
from ringdance.data.sources import Source, load_data
from ringdance.training.checkpoint_file import Checkpoint
from ringdance.training.console import wants_bar
from ringdance.training.placement import Placement
from ringdance.training.precision import has_fast_bf16
from ringdance.training.progress import Progress
from ringdance.training.resolve import Ranks, Resolved, resolve_new, resolve_resumed
from ringdance.training.settings import Invocation, Layer, Settings, check_layer, flag
from utils import UserError, did_you_mean


@dataclass(frozen=True)
class Start:
    resolved: Resolved
    preprocessing: Preprocessing
    progress: Progress
    checkpoint: Checkpoint | None


def decide_start(
    typed: Layer, placement: Placement, group: Group, device: torch.device
) -> tuple[Start, ImageData]:
    ranks = Ranks(group.size, group.adasum_averaged_ranks(device))
    call, checkpoint = placement.call, placement.checkpoint
    named_data = typed.get("data")
    if named_data:
        typed = typed | {"data": str(Path(named_data).resolve())}
    if typed.get("precision") == "auto":
        typed = typed | {"precision": _fastest_precision(device)}
    if checkpoint:
        resolved = resolve_resumed(_stored(checkpoint, placement.source), typed, ranks)
    else:
        resolved = resolve_new(typed, ranks)
    # Before the data, which may mean a long download.
    _check_settings(resolved.settings, call, group, device)
    source = _source(resolved.settings, call)
    data = load_data(source, wants_bar(call.progress))
    if typed.get("num_classes", len(data.classes)) != len(data.classes):
        raise UserError(
            f"--num-classes is {typed['num_classes']}, but the data has {len(data.classes)}.\n"
            "Leave it out: the classifier's size comes from the data."
        )
    if checkpoint:
        return _resumed(resolved, checkpoint, placement, data), data
    settings = _with_facts(resolved.settings, source, data, device)
    _check_fit(settings, data)
    preprocessing = Preprocessing(settings.image_size, data.mean, data.std)
    progress = Progress(len(data.train), settings.global_batch_size)
    return Start(replace(resolved, settings=settings), preprocessing, progress, None), data


def _fastest_precision(device: torch.device) -> str:
    return "bf16" if has_fast_bf16(device) else "fp32"


def _stored(checkpoint: Checkpoint, source: Path | None) -> Resolved:
    if unknown := checkpoint["settings"].keys() - Settings.model_fields.keys():
        raise UserError(
            f"{source} has the setting {min(unknown)}, which this ringdance does not know.\n"
            "Update ringdance."
        )
    settings = Settings(**check_layer(checkpoint["settings"], str(source)))
    return Resolved(settings, checkpoint["rate_rule"], checkpoint["derivation"])


def _source(settings: Settings, call: Invocation) -> Source:
    return Source(
        path=Path(settings.data) if settings.data else None,
        dataset=settings.dataset,
        mirror=call.mirror,
        mirror_checksum=call.mirror_checksum,
        class_count=settings.num_classes,
        image_size=settings.image_size,
        synthetic_count=settings.synthetic_samples,
    )


def _with_facts(
    settings: Settings, source: Source, data: ImageData, device: torch.device
) -> Settings:
    """`settings` with nothing left to detect, so that a resume elsewhere means the same."""
    facts: Layer = {"dataset": data.name, "num_classes": len(data.classes)}
    if source.location:
        facts["data"] = str(source.location.resolve())
    if settings.stem == "auto":
        facts["stem"] = models.stem_for(settings.image_size)
    if settings.precision == "auto":
        facts["precision"] = _fastest_precision(device)
    return settings.model_copy(update=facts)


def _check_settings(
    settings: Settings, call: Invocation, group: Group, device: torch.device
) -> None:
    if settings.arch not in models.ZOO:
        raise UserError(
            f"There is no network {settings.arch}.{did_you_mean(settings.arch, models.ZOO)}\n"
            f"-a takes {', '.join(models.ZOO)}."
        )
    on_gpu = device.type == "cuda"
    if settings.precision == "bf16" and on_gpu and not torch.cuda.is_bf16_supported():
        raise UserError("This GPU has no bfloat16.\nUse --precision fp16.")
    if call.evaluate:
        return
    if settings.global_batch_size < group.size:
        raise UserError(
            f"A global batch of {settings.global_batch_size} leaves some of the {group.size} ranks "
            "without a sample.\nUse fewer ranks, or start a run with a larger batch."
        )
    if settings.use_adasum and (obstacle := group.adasum_obstacle(device)):
        raise UserError(f"{obstacle}.\nChange the launch, or give --no-use-adasum.")
    if settings.use_adasum and settings.gradient_predivide_factor != 1:
        raise UserError(
            "--gradient-predivide-factor splits an average, and --use-adasum takes none.\n"
            "Keep one of the two."
        )


def _check_fit(settings: Settings, data: ImageData) -> None:
    if settings.global_batch_size > len(data.train):
        raise UserError(
            f"The global batch of {settings.global_batch_size} is more than the {len(data.train)} "
            "training images, so an epoch would have no step.\n"
            f"Lower -b, or give --global-batch-size {len(data.train)} or less."
        )
    if settings.crop_padding >= data.image_size:
        raise UserError(
            f"{flag('crop_padding')} {settings.crop_padding} can shift the whole image out of view."
            f"\nUse less than {data.image_size}."
        )


def _resumed(
    resolved: Resolved, checkpoint: Checkpoint, placement: Placement, data: ImageData
) -> Start:
    progress = Progress.from_state_dict(checkpoint["progress"])
    remedy = "Name the data that the run began with, or start a new run."
    if data.classes != checkpoint["classes"]:
        found, stored = (", ".join(names[:12]) for names in (data.classes, checkpoint["classes"]))
        raise UserError(
            f"The data's {len(data.classes)} classes ({found}) are not the run's "
            f"{len(checkpoint['classes'])} ({stored}).\n{remedy}"
        )
    if not placement.call.evaluate:
        if len(data.train) != progress.train_count:
            raise UserError(
                f"The data has {len(data.train)} training images, and the run had "
                f"{progress.train_count}.\n{remedy}"
            )
        _check_fit(resolved.settings, data)
        # best.pt is written first, so after a kill or a fallback it can be ahead of the checkpoint.
        on_disk = placement.origin.best_top1() if placement.origin else None
        known = [score for score in (on_disk, progress.best_top1) if score is not None]
        progress = replace(progress, best_top1=max(known, default=None))
    steps = checkpoint["preprocessing"]
    preprocessing = Preprocessing(steps["image_size"], tuple(steps["mean"]), tuple(steps["std"]))
    return Start(resolved, preprocessing, progress, checkpoint)

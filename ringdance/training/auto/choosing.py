"""What --recipe auto chooses. A setting that the user has typed is never among it."""

import importlib.util
import time
from typing import NamedTuple

import torch
from torch import nn

from ringdance import models
from ringdance.config.durations import parse_duration
from ringdance.config.frames import frame_of
from ringdance.config.probe_settings import idle_under_probe
from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.files.file_list import FileData
from ringdance.data.host_limits import free_memory
from ringdance.data.splits import Data, class_counts
from ringdance.data.transforms.augment import Preprocessing
from ringdance.runtime import cpu
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.auto import speed
from ringdance.training.auto.schedule import (
    LEAST_EPOCHS,
    MOST_EPOCHS,
    Counts,
    Schedule,
    choose_schedule,
)
from ringdance.training.auto.speed import ImageSeconds

_DEFAULT_SECONDS = 15 * 60
# The rest is for saving, the optimizer, the fit, the ranks' traffic, and a device that slows down.
_PLANNED_SHARE = 0.8
_SHARES_OF_SIDE = (1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25)
_TIMED_SHARE = 0.625
_LARGEST_SIDE = 224
_LARGEST_SIDE_OF_SMALL = 112  # Enlarging images of up to 64 pixels any further shows no more.
_LEAST_IMAGES_OF_A_CLASS = 10  # On average. With fewer, only the classifier is fitted.
_UNEVEN_RATIO = 3
_BATCH, _LEAST_BATCH_OF_A_RANK = 32, 8
_BYTES_OF_FEATURES = 2 * 4 * 2048  # Of an image: two copies of a wide backbone's.


class _Backbone(NamedTuple):
    """`least_work` is the multiply-adds for each image below which a smaller one does better."""

    weights: str
    least_work: float


_TRANSFORMERS = (
    _Backbone("hf:facebook/dinov2-base", 23e9 * 3 * MOST_EPOCHS),  # Ten epochs at 224 pixels.
    _Backbone("hf:facebook/dinov2-small", 0.8e9),  # A probe at 84 pixels.
)
_SMALLEST_BACKBONE = "hf:timm/resnet18.a1_in1k"
_SHARE_OF_PEAK = 0.25  # Of the device's speed in a product of large matrices.


class Choices(NamedTuple):
    """Settings, and the `notes` that tell the user of them."""

    settings: Overrides
    notes: tuple[str, ...]


def choose_backbone(
    typed: Overrides, files: FileData | None, ranks: int, device: torch.device
) -> Choices:
    """Choose the weights, before the data is loaded. `files` are its list, if it has one."""
    whole_image = {} if typed.keys() & {"resize_mode", "val_resize"} else {"resize_mode": "squash"}
    if typed.keys() & {"weights", "pretrained", "arch"}:
        return Choices(whole_image, ())
    weights, reason = _SMALLEST_BACKBONE, "the time is too short for DINOv2"
    if not importlib.util.find_spec("transformers"):
        reason = "DINOv2, which does better, needs the extra [transformers]"
    elif files is None:
        weights, reason = _TRANSFORMERS[-1].weights, "it suits most data"
    else:
        peak = speed.multiply_adds_per_second(device) * ranks
        count = len(files.train) + len(files.val) + len(files.test)
        work = _seconds_left(typed) * peak * _SHARE_OF_PEAK / count
        affordable = [backbone for backbone in _TRANSFORMERS if backbone.least_work <= work]
        if affordable:
            weights, reason = affordable[0].weights, "it is the largest that the time allows"
    return Choices(whole_image | {"weights": weights}, (f"auto chose {weights}: {reason}",))


def choose_training(
    settings: Settings,
    typed: Overrides,
    data: Data,
    steps: Preprocessing,
    call: Invocation,
    ranks: int,
    device: torch.device,
) -> Choices:
    """Choose the size, the method and the balance. `settings` have the backbone and its size."""
    counts = Counts(len(data.train), len(data.val), len(data.test))
    speeds = _speeds(settings, typed, data, steps, call, ranks, device)
    epochs = range(LEAST_EPOCHS, MOST_EPOCHS + 1)
    if "epochs" in typed:
        epochs = range(typed["epochs"], typed["epochs"] + 1)
    seconds = _seconds_left(typed) * _PLANNED_SHARE
    schedule = choose_schedule(speeds, counts, seconds, _methods(settings, typed, data), epochs)
    chosen: Overrides = {"image_size": schedule.side, "probe": schedule.probe}
    if schedule.probe == "only":
        chosen["freeze"] = "backbone"
    else:
        batch = min(max(_BATCH, _LEAST_BATCH_OF_A_RANK * ranks), counts.train)
        chosen |= {"epochs": schedule.epochs, "global_batch_size": batch}
    balance = _balance(typed, data)
    notes = (_schedule_note(schedule, seconds, typed), *balance.notes)
    return Choices(chosen | balance.settings, notes)


def _seconds_left(typed: Overrides) -> float:
    limit = parse_duration(typed["time_limit"]) if typed.get("time_limit") else _DEFAULT_SECONDS
    return max(0.0, limit - (time.monotonic() - HEARTBEAT.began))


def _methods(settings: Settings, typed: Overrides, data: Data) -> tuple[str, ...]:
    """The values of --probe that suit the data and what the user has typed."""
    if "probe" in typed:
        return (typed["probe"],)
    count = len(data.train) + len(data.val) + len(data.test)
    is_averaged = settings.ema_decay or settings.ema_span
    if count * _BYTES_OF_FEATURES > free_memory() or is_averaged or settings.enable_model_parallel:
        return ("off",)
    if idle_under_probe(typed):
        return ("first",)
    if len(data.train) < _LEAST_IMAGES_OF_A_CLASS * len(data.classes) or settings.freeze != "none":
        return ("only",)
    return "only", "first"


def _speeds(
    settings: Settings,
    typed: Overrides,
    data: Data,
    steps: Preprocessing,
    call: Invocation,
    ranks: int,
    device: torch.device,
) -> dict[int, ImageSeconds]:
    """The time that an image takes all ranks together, at each side that may be chosen."""
    sides = timed = [settings.image_size]
    if not typed.keys() & {"image_size", "image_width", "val_resize"} and not settings.image_width:
        sides, timed = (
            _sides(settings, data, _SHARES_OF_SIDE),
            _sides(settings, data, [_TIMED_SHARE]),
        )
    at_timed = settings.model_copy(update={"image_size": timed[0]})
    shape = steps.tensor_shape or (3, *frame_of(at_timed).shape)
    network = speed.network_seconds(at_timed, shape, call, device)
    decoding = speed.decoding_seconds(data, steps.rendering(settings.max_pixels))
    speeds = {}
    for side in sides:
        each = network.times((side / timed[0]) ** 2)
        if device.type == "cuda":  # Workers decode meanwhile, and a small batch is no quicker.
            least = decoding / max(1, cpu.usable_cpus() // torch.cuda.device_count() - 1)
            each = ImageSeconds(*(max(*times, least) for times in zip(each, network, strict=True)))
        else:
            each = ImageSeconds(*(seconds + decoding for seconds in each))
        speeds[side] = each.times(1 / ranks)
    return speeds


def _sides(settings: Settings, data: Data, shares: tuple[float, ...] | list[float]) -> list[int]:
    """These `shares` of the largest useful side, in whole patches."""
    if models.architecture(settings.arch).custom:
        return [settings.image_size]  # Nothing says which other sizes it takes.
    largest = min(
        settings.image_size, _LARGEST_SIDE_OF_SMALL if data.decoded_size else _LARGEST_SIDE
    )
    model = models.create_meta_model(settings.arch, 2, settings.stem, settings.input_size)
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    unit = first.stride[0] if first else 1
    least = min(largest, _LARGEST_SIDE * min(_SHARES_OF_SIDE))
    return [unit * max(1, round(max(least, largest * share) / unit)) for share in shares]


def _balance(typed: Overrides, data: Data) -> Choices:
    counts = class_counts(data, data.train)
    largest, smallest = counts.max(), counts[counts > 0].min()
    is_even = largest < _UNEVEN_RATIO * smallest
    if is_even or data.label_sets is not None or typed.keys() & {"class_balance", "loss"}:
        return Choices({}, ())
    note = (
        f"auto chose --class-balance loss: the classes have from {smallest:,} to {largest:,} images"
    )
    return Choices({"class_balance": "loss", "best_metric": "balanced_accuracy"}, (note,))


def _schedule_note(schedule: Schedule, seconds: float, typed: Overrides) -> str:
    tuning = f"{schedule.epochs} epochs of fine-tuning"
    method = {"only": "a probe", "first": f"a probe and then {tuning}", "off": tuning}
    note = (
        f"auto chose {method[schedule.probe]} at {schedule.side} px, which should take about "
        f"{schedule.seconds / 60:.1f} minutes"
    )
    if not typed.get("time_limit"):
        return f"{note}; it plans for {_DEFAULT_SECONDS // 60} unless you give --time-limit"
    if schedule.seconds > seconds / _PLANNED_SHARE:
        return f"{note}; nothing fits --time-limit, so the run will stop, and --resume goes on"
    return note

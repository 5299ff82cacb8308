"""What --recipe auto chooses. A setting that the user has typed is never among it."""

import time
from typing import NamedTuple

import torch

from ringdance import models
from ringdance.config.durations import parse_duration
from ringdance.config.probe_settings import idle_under_probe
from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.files.file_list import FileData
from ringdance.data.host_limits import free_memory
from ringdance.data.splits import Data, class_counts
from ringdance.data.transforms.augment import Preprocessing
from ringdance.runs.heads import has_embedding_head
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.auto import speed
from ringdance.training.auto.backbones import choose_weights
from ringdance.training.auto.schedule import (
    LEAST_EPOCHS,
    MOST_EPOCHS,
    WANTED_EPOCHS,
    Counts,
    Method,
    Schedule,
    choose_schedule,
)
from ringdance.training.auto.sizes import possible_sides
from ringdance.training.closing import counted

_DEFAULT_MINUTES = 15
# The rest is for saving, the optimizer, the fit, the ranks' traffic, and a device that slows down.
_PLANNED_SHARE = 0.8
_LEAST_IMAGES_OF_A_CLASS = 10  # On average. With fewer, only the classifier is fitted.
_UNEVEN_RATIO = 3
_BATCH, _LEAST_BATCH_OF_A_RANK = 32, 8
_BYTES_OF_FEATURES = 2 * 4 * 2048  # Of an image: two copies of a wide backbone's.


class Choices(NamedTuple):
    """Settings, and the `notes` that tell the user of them."""

    settings: Overrides
    notes: tuple[str, ...] = ()


def choose_backbone(
    typed: Overrides, files: FileData | None, ranks: int, device: torch.device
) -> Choices:
    """Choose the weights and the resize mode, which must be known before the data is loaded."""
    chosen = {} if typed.keys() & {"resize_mode", "val_resize"} else {"resize_mode": "squash"}
    if typed.keys() & {"weights", "pretrained", "arch"}:
        return Choices(chosen)
    weights, reason = choose_weights(files, _seconds_left(typed), ranks, device)
    return Choices(chosen | {"weights": weights}, (f"auto chose {weights}: {reason}",))


def choose_training(
    settings: Settings,
    typed: Overrides,
    data: Data,
    steps: Preprocessing,
    weights: models.Weights | None,
    call: Invocation,
    ranks: int,
    device: torch.device,
) -> Choices:
    """Choose the size, the method and the balance. `settings` have the backbone and its size."""
    counts = Counts(len(data.train), len(data.val), len(data.test))
    sides = possible_sides(settings, typed, data, weights)
    trial = speed.try_network(settings, sides[len(sides) // 2], steps, call, device)
    decoding = speed.decoding_seconds(data, steps.rendering(settings.max_pixels))
    speeds = {side: trial.seconds_at(side, decoding, device).times(1 / ranks) for side in sides}
    methods, seconds = _methods(settings, typed, data, trial), _seconds_left(typed)
    schedule = choose_schedule(speeds, methods, counts, seconds * _PLANNED_SHARE)
    probe, epochs, share = schedule.method
    chosen: Overrides = {"image_size": schedule.side, "probe": probe}
    if probe == "only":
        chosen["freeze"] = "backbone"
    else:
        batch = min(max(_BATCH, _LEAST_BATCH_OF_A_RANK * ranks), counts.train)
        blocks = round(share * trial.block_count) if share < 1 else 0
        chosen |= {"epochs": epochs, "global_batch_size": batch, "tune_blocks": blocks}
        if epochs < WANTED_EPOCHS:  # So short a run has no time to overfit.
            chosen["drop_path"] = 0.0
    balance = _balance(typed, data, "loss" if probe == "only" else "sampler")
    notes = (_schedule_note(schedule, seconds, typed), *balance.notes)
    return Choices(chosen | balance.settings, notes)


def _seconds_left(typed: Overrides) -> float:
    limit = parse_duration(typed.get("time_limit") or f"{_DEFAULT_MINUTES}m")
    return max(0.0, limit - (time.monotonic() - HEARTBEAT.began))


def _methods(settings: Settings, typed: Overrides, data: Data, trial: speed.Trial) -> list[Method]:
    """Those that suit the data, the network, and what the user has typed."""
    lengths = [typed["epochs"]] if "epochs" in typed else range(LEAST_EPOCHS, MOST_EPOCHS + 1)
    blocks = max(1, trial.block_count)
    shares = {1.0, max(1, blocks // 3) / blocks}
    if "tune_blocks" in typed:
        shares = {min(1.0, typed["tune_blocks"] / blocks) or 1.0}
    if settings.freeze == "backbone":
        shares = {0.0}
    methods = []
    for probe in _probes(settings, typed, data, trial):
        if probe == "only":
            methods.append(Method(probe))
        else:
            methods += [Method(probe, epochs, share) for epochs in lengths for share in shares]
    return methods


def _probes(settings: Settings, typed: Overrides, data: Data, trial: speed.Trial) -> list[str]:
    """The values of --probe to choose among."""
    if "probe" in typed:
        return [typed["probe"]]
    count = len(data.train) + len(data.val) + len(data.test)
    conflicts = settings.ema_decay or settings.ema_span or settings.enable_model_parallel
    conflicts = conflicts or has_embedding_head(settings) or settings.open_set
    if count * _BYTES_OF_FEATURES > free_memory() or conflicts or not trial.can_be_probed:
        return ["off"]
    if idle_under_probe(typed):
        return ["first"]
    if len(data.train) < _LEAST_IMAGES_OF_A_CLASS * len(data.classes) or settings.freeze != "none":
        return ["only"]
    return ["only", "first"]


def _balance(typed: Overrides, data: Data, how: str) -> Choices:
    counts = class_counts(data, data.train)
    if data.label_sets is not None or typed.keys() & {"class_balance", "loss"}:
        return Choices({})
    largest, smallest = counts.max(), counts[counts > 0].min()
    if largest < _UNEVEN_RATIO * smallest:
        return Choices({})
    sizes = f"from {smallest:,} to {largest:,} images"
    note = f"auto chose --class-balance {how}: the classes have {sizes}"
    return Choices({"class_balance": how, "best_metric": "balanced_accuracy"}, (note,))


def _schedule_note(schedule: Schedule, seconds_left: float, typed: Overrides) -> str:
    tuning = f"{counted(schedule.method.epochs, 'epoch')} of fine-tuning"
    method = {"only": "a probe", "first": f"a probe and then {tuning}", "off": tuning}
    minutes = counted(max(1, round(schedule.seconds / 60)), "minute")
    note = f"auto chose {method[schedule.method.probe]} at {schedule.side} px, in about {minutes}"
    if not typed.get("time_limit"):
        return f"{note}; without --time-limit, it plans for up to {_DEFAULT_MINUTES} minutes"
    if schedule.seconds > seconds_left:
        return f"{note}; nothing fits --time-limit, so the run will stop, and --resume goes on"
    return note

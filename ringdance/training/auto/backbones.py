"""The pretrained weights that --recipe auto starts from, unless the user names some."""

import importlib.util

import torch

from ringdance.data.files.file_list import FileData
from ringdance.models import ModelError, hub
from ringdance.training.auto import speed

_BASE, _SMALL = "hf:facebook/dinov2-base", "hf:facebook/dinov2-small"
_RESNET = "hf:timm/resnet18.a1_in1k"
# The multiply-adds for each image from which a backbone is chosen.
_WORK_FOR_BASE = 23e9 * 3 * 10  # Ten epochs at 224 pixels.
_WORK_FOR_SMALL = 0.8e9  # A probe at 84 pixels.
_SHARE_OF_PEAK = 0.25  # Of the device's speed in a product of large matrices.


def choose_weights(
    files: FileData | None, seconds: float, ranks: int, device: torch.device
) -> tuple[str, str]:
    """Return a value of --weights, and the reason for it. `files` list the data, if it has any."""
    if not importlib.util.find_spec("transformers"):
        return _RESNET, "DINOv2, which does better, needs the extra [transformers]"
    if files is None:
        return _SMALL, "it suits most data"
    count = len(files.train) + len(files.val) + len(files.test)
    work = seconds * ranks * speed.multiply_adds_per_second(device) * _SHARE_OF_PEAK / count
    if work < _WORK_FOR_SMALL:
        return _RESNET, "the time is too short for DINOv2"
    if work < _WORK_FOR_BASE:
        return _SMALL, "it suits the device and the time"
    try:
        hub.download(_BASE)
    except ModelError:
        return _SMALL, f"{_BASE} cannot be fetched"
    return _BASE, "the device is fast enough for it"

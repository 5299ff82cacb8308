"""Refusing synthetic data and batches that are certain not to fit in the host's memory."""

import math

import torch

from ringdance.config.frames import frame_of, train_frames
from ringdance.config.settings import Invocation, Settings
from ringdance.data.host_limits import require_memory
from ringdance.data.readers.generated import synthetic_bytes
from ringdance.parallel import Group
from ringdance.runtime.precision import weight_type

# For each sample: its place in the epoch's order, and the hashes that are sorted to give it.
_ORDER_BYTES = 24


def refuse_oversized_synthetic_data(settings: Settings, call: Invocation, group: Group) -> None:
    """Raise `UserError` if this host's ranks cannot each hold a copy of the data."""
    samples, classes, frame = settings.synthetic_samples, settings.num_classes, frame_of(settings)
    needed = synthetic_bytes(samples, classes, *frame.shape)
    if not (call.evaluate or call.dry_run):
        needed += samples * _ORDER_BYTES
    require_memory(
        needed * group.local_size,
        f"{samples:,} synthetic images of {frame} pixels in {classes:,} classes",
        "Lower --synthetic-samples, --num-classes or --image-size.",
    )


def refuse_oversized_batches(
    settings: Settings,
    call: Invocation,
    val_count: int,
    group: Group,
    device: torch.device,
    tensor_shape: tuple[int, ...] | None = None,
) -> None:
    """Raise `UserError` if the images of one batch do not fit, before any layer has seen them."""
    # Images are bytes on the host, and numbers on the device.
    value_bytes = weight_type(settings.precision).itemsize if device.type == "cpu" else 1
    tensor_values = math.prod(tensor_shape) if tensor_shape else None
    count, frame = min(settings.val_batch_size, val_count), frame_of(settings)
    require_memory(
        count * (tensor_values or 3 * frame.height * frame.width) * value_bytes,
        f"A validation batch of {count:,} images of {frame} pixels",
        "Lower --val-batch-size or --image-size.",
    )
    if call.evaluate:
        return
    count = math.ceil(settings.global_batch_size * group.local_size / group.size)
    _, frame = train_frames(settings)
    require_memory(
        count * (tensor_values or 3 * frame.height * frame.width) * value_bytes,
        f"This host's {count:,} images of {frame} pixels in each step",
        "Lower --global-batch-size, which is loaded at once, or --image-size and --train-size.",
    )

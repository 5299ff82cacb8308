"""Timing the device, the network and the decoder for a moment, before a run begins."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ringdance import models
from ringdance.config.frames import frame_of
from ringdance.config.settings import Invocation, Settings
from ringdance.data.files.file_list import FileList
from ringdance.data.pixels.views import Renderer, Rendering, View
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Preprocessing
from ringdance.features.backbone import Backbone
from ringdance.kernels.layers import use_kernels
from ringdance.runs.networks import create_network
from ringdance.runtime import cpu
from ringdance.runtime.known_errors import explained
from ringdance.runtime.precision import autocast, has_fast_bf16, wants_kernels, weight_type
from ringdance.utils import UserError, first_line

_IMAGES_ON_CPU, _IMAGES_ON_GPU = 16, 32
_DECODED_FILES = 8


class ImageSeconds(NamedTuple):
    """The time that one rank needs for an image: to score it, and to train on it."""

    scoring: float
    training: float

    def times(self, factor: float) -> "ImageSeconds":
        return ImageSeconds(self.scoring * factor, self.training * factor)


def multiply_adds_per_second(device: torch.device) -> float:
    """Time a product of matrices, which bounds what any network reaches on `device`."""
    side = 4096 if device.type == "cuda" else 1024
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    return side**3 / _seconds(lambda: matrix @ matrix, device)


class Trial(NamedTuple):
    """What a network has shown on images of this `side`."""

    side: int
    seconds: ImageSeconds
    block_count: int
    can_be_probed: bool

    def seconds_at(self, side: int, decoding: float, device: torch.device) -> ImageSeconds:
        """Estimate the time for an image of another `side`, which one core is `decoding` for."""
        each = self.seconds.times((side / self.side) ** 2)
        if device.type != "cuda":
            return ImageSeconds(each.scoring + decoding, each.training + decoding)
        if side < self.side:  # A GPU is not full with one small batch, so less work is no quicker.
            each = self.seconds
        workers = max(1, cpu.usable_cpus() // torch.cuda.device_count() - 1)
        return ImageSeconds(*(max(seconds, decoding / workers) for seconds in each))


def try_network(
    settings: Settings, side: int, steps: Preprocessing, call: Invocation, device: torch.device
) -> Trial:
    """Try the network of `settings`, with random weights, on images of this `side`."""
    cpu.keep_freed_memory()
    settings = settings.model_copy(update={"image_size": side})
    dtype, shape = (
        weight_type(settings.precision),
        steps.tensor_shape or (3, *frame_of(settings).shape),
    )
    model = create_network(settings, settings.num_classes, device, dtype, shape)
    models.use_channels_last(model)
    block_count = len(models.blocks_of(model))
    if wants_kernels(settings, call, device):
        use_kernels(model)
    count = _IMAGES_ON_GPU if device.type == "cuda" else _IMAGES_ON_CPU
    inputs = torch.rand(count, *shape, dtype=dtype, device=device)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    try:
        seconds = network_seconds(model, inputs, settings.precision)
    except (AssertionError, RuntimeError, ValueError) as error:
        if explained(error):  # Such as lack of memory.
            raise
        raise UserError(
            f"{models.short_name(settings.arch)} fails on images of {frame_of(settings)} pixels: "
            f"{first_line(error)}.\nGive the --image-size that it was designed for."
        ) from error
    try:
        Backbone(model, settings.arch, settings.precision, inputs[:1])
    except UserError:
        return Trial(side, seconds, block_count, can_be_probed=False)
    return Trial(side, seconds, block_count, can_be_probed=True)


def network_seconds(model: nn.Module, inputs: torch.Tensor, precision: str) -> ImageSeconds:
    """Time a forward pass, and one with a backward pass."""

    def forward() -> torch.Tensor:
        with autocast(precision, inputs.device):
            return model(inputs)

    model.eval()
    scoring = _seconds(torch.no_grad()(forward), inputs.device)
    model.train()
    training = _seconds(lambda: forward().float().sum().backward(), inputs.device)
    return ImageSeconds(scoring, training).times(1 / len(inputs))


def decoding_seconds(data: Data, rendering: Rendering) -> float:
    """Time how long one core needs to decode an image. Those in memory need none."""
    if not isinstance(data.train, FileList):
        return 0.0
    views, render = (
        list(map(View, data.train.spread(_DECODED_FILES))),
        Renderer.for_batches(rendering),
    )
    return _seconds(lambda: render(views), torch.device("cpu")) / len(views)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The quicker of two calls, since the first also allocates memory and chooses kernels."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)

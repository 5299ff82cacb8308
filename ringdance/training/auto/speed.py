"""Timing the device, the network and the decoder for a moment, before a run begins."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ringdance import models
from ringdance.config.settings import Invocation, Settings
from ringdance.data.files.file_list import FileList
from ringdance.data.pixels.views import Renderer, Rendering, View
from ringdance.data.splits import Data
from ringdance.kernels.layers import use_kernels
from ringdance.runs.networks import create_network
from ringdance.runtime import cpu
from ringdance.runtime.precision import autocast, has_fast_bf16, wants_kernels, weight_type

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


def network_seconds(
    settings: Settings, shape: tuple[int, ...], call: Invocation, device: torch.device
) -> ImageSeconds:
    """Time the network of `settings`, with random weights, on inputs of `shape` (C x H x W)."""
    cpu.keep_freed_memory()
    dtype, count = weight_type(settings.precision), _IMAGES_ON_CPU
    if device.type == "cuda":
        count = _IMAGES_ON_GPU
    model = create_network(settings, settings.num_classes, device, dtype, shape)
    models.use_channels_last(model)
    if wants_kernels(settings, call, device):
        use_kernels(model)
    inputs = torch.rand(count, *shape, dtype=dtype, device=device)
    inputs = inputs.contiguous(memory_format=torch.channels_last)

    def forward() -> torch.Tensor:
        with autocast(settings.precision, device):
            return model(inputs)

    model.eval()
    scoring = _seconds(torch.no_grad()(forward), device)
    model.train()
    training = _seconds(lambda: forward().float().sum().backward(), device)
    return ImageSeconds(scoring / count, training / count)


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

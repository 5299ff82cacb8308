"""Running a trained model over a user's pictures, a batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringdance import models
from ringdance.config.settings import Invocation
from ringdance.data.pixels.views import Failures
from ringdance.inference.listed import Pictures
from ringdance.inference.pictures import input_batches
from ringdance.inference.trained import Trained
from ringdance.kernels.layers import use_kernels
from ringdance.runtime import cpu
from ringdance.runtime.device import device_for_tool
from ringdance.runtime.precision import at_least_float32, autocast, wants_kernels
from ringdance.training.converting.conversions import kernel_difference, warn_of_plain_layers
from ringdance.training.input import default_workers
from ringdance.utils import UserError

PathLike = str | os.PathLike[str]


class Outputs(NamedTuple):
    """`values` has a row for each of `paths`. The rows of `failures` hold nothing of use."""

    paths: list[str]
    values: Tensor
    failures: Failures


def picture_paths(pictures: Any, function: str) -> list[PathLike]:
    """Check what a user has given to the public `function` as its pictures."""
    is_single = isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable)
    paths = [pictures] if is_single else list(pictures)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UserError(
                f"{function} takes the paths of image files, and got a {type(path).__name__}.\n"
                "Name files or folders. To score a Dataset, use ringdance.evaluate."
            )
    return paths


def find_device(wanted: str) -> torch.device:
    """Return the device of that name, or raise a `UserError`."""
    kind, _, number = wanted.partition(":")
    if wanted not in ("auto", "cpu", "cuda") and not (kind == "cuda" and number.isdecimal()):
        raise UserError(f"There is no device {wanted}.\nUse auto, cpu, cuda or cuda:N.")
    return device_for_tool(wanted)


def outputs_of(
    forward: Callable[[Tensor], Tensor],
    trained: Trained,
    pictures: Pictures,
    device: torch.device,
    batch_size: int,
    workers: int | None,
) -> Iterator[Outputs]:
    """Put the model on `device` now. Gives what `forward`, which calls it, makes of each batch."""
    trained.preprocessing.require_for_images()
    models.use_channels_last(trained.model.to(device))
    if wants_kernels(trained.settings.model_copy(update={"compile": False}), Invocation(), device):
        shape, images = trained.preprocessing.input_shape, min(batch_size, len(pictures))
        difference = kernel_difference(trained.model, shape, images, training=False)
        if difference:
            warn_of_plain_layers(trained.settings.arch, difference)
        else:
            use_kernels(trained.model)
    if workers is None:
        workers = min(default_workers(cpu.usable_cpus(), device), len(pictures) // batch_size)
    pictures.warn_of_misfits(trained.preprocessing.decoding(trained.settings.max_pixels))

    def outputs(workers: int) -> Iterator[Outputs]:
        for paths, inputs, failures in input_batches(
            trained, pictures, batch_size, workers, device
        ):
            with torch.no_grad(), autocast(trained.settings.precision, device):
                values = at_least_float32(forward(inputs))
            yield Outputs(paths, values, failures)

    return outputs(workers)

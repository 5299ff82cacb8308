"""The files that a user names, as the inputs that validation would make of them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringdance.data.pixels.decoding import Pixels
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.transforms.augment import Preprocessor
from ringdance.data.workers import Workers
from ringdance.inference.listed import Pictures
from ringdance.inference.trained import Trained
from ringdance.runtime.precision import weight_type

__all__ = ["Inputs", "Pictures", "input_batches"]


class Inputs(NamedTuple):
    """A batch with a row for each of `paths`. The rows of `failures` hold nothing of use."""

    paths: list[str]
    inputs: Tensor
    failures: Failures


def input_batches(
    trained: Trained, pictures: Pictures, batch_size: int, workers: int, device: torch.device
) -> Iterator[Inputs]:
    """Decode and preprocess `pictures` as the run's validation did, a batch at a time."""
    steps, small = trained.preprocessing, trained.decoded_size
    final = steps.rendering(trained.settings.max_pixels)
    first = Rendering.into(steps.frame.at(small), final.decoding) if small else final
    # As in training: small images are decoded at their own size, and then resized once more.
    training = replace(
        final,
        min_crop_area=trained.settings.min_crop_area,
        warp=trained.settings.warp,
        trivial_augment=trained.settings.trivial_augment,
    )
    is_plain = training.is_plain and not trained.settings.has_augment_function
    again = Renderer.for_batches(final) if small and not is_plain else None
    preprocess = Preprocessor(steps, weight_type(trained.settings.precision), device)
    files = pictures.located()
    asked, remembered = itertools.tee(iter(lambda: list(itertools.islice(files, batch_size)), []))
    pool: Workers[list[View], tuple[Pixels, Failures]]
    with Workers(functools.partial(Renderer.for_batches, first), workers) as pool:
        rendered = pool.map([View(location) for _, location in batch] for batch in asked)
        for (images, failures), batch in zip(rendered, remembered, strict=True):
            paths = [name for name, _ in batch]
            images[np.fromiter(failures, int)] = 0
            images = again(list(map(View, images)))[0] if again else images
            yield Inputs(paths, preprocess(torch.from_numpy(images).to(device)), failures)

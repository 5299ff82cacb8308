"""The files that a user names, as the inputs that validation would make of them."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringdance.data.files.file_list import FileList, Location
from ringdance.data.files.listing import list_images
from ringdance.data.pixels.decoding import Decoding, Pixels
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.transforms.augment import Preprocessor
from ringdance.data.workers import Workers
from ringdance.disk.reading import cannot_read
from ringdance.inference.trained import Trained
from ringdance.runtime.precision import weight_type
from ringdance.utils import UserError, printable, some_of


class Pictures:
    """Files, and the images in and below folders, in that order. Each costs its name."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        names = [os.fspath(path) for path in paths]
        absent = [name for name in names if not os.path.lexists(name)]
        if absent:
            raise UserError(f"{printable(some_of(absent))} does not exist.\nCorrect the path.")
        self._parts = [_listed(name) if os.path.isdir(name) else name for name in names]

    def __len__(self) -> int:
        return sum(1 if isinstance(part, str) else len(part) for part in self._parts)

    def __iter__(self) -> Iterator[str]:
        for part in self._parts:
            if isinstance(part, str):
                yield part
            else:
                yield from (part.location(sample).path for sample in range(len(part)))


def _listed(folder: str) -> FileList:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The labels may be going to stdout.
            return replace(list_images(Path(folder)).files, root=folder)
    except OSError as error:
        raise cannot_read(error, folder, "Check its permissions.") from error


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
    decoding = Decoding(steps.exif_rotation, trained.settings.max_pixels)
    final = Rendering(
        steps.resize or steps.image_size, steps.image_size, steps.interpolation, decoding=decoding
    )
    first = Rendering(small, small, decoding=decoding) if small else final
    # As in training: small images are decoded at their own size, and then resized once more.
    training = replace(
        final,
        min_crop_area=trained.settings.min_crop_area,
        trivial_augment=trained.settings.trivial_augment,
    )
    is_plain = training.is_plain and not trained.settings.augment
    again = Renderer.for_batches(final) if small and not is_plain else None
    preprocess = Preprocessor(steps, weight_type(trained.settings.precision), device)
    names = iter(pictures)
    asked, remembered = itertools.tee(iter(lambda: list(itertools.islice(names, batch_size)), []))
    pool: Workers[list[View], tuple[Pixels, Failures]]
    with Workers(functools.partial(Renderer.for_batches, first), workers) as pool:
        rendered = pool.map([View(Location(path)) for path in paths] for paths in asked)
        for (images, failures), paths in zip(rendered, remembered, strict=True):
            images[np.fromiter(failures, int)] = 0
            images = again(list(map(View, images)))[0] if again else images
            yield Inputs(paths, preprocess(torch.from_numpy(images).to(device)), failures)

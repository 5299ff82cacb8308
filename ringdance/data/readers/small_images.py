"""Files of small images, decoded once into memory."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ringdance.data.crop_notes import sampled_shapes
from ringdance.data.files.broken import refuse_over_budget
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.host_limits import require_memory
from ringdance.data.images import ImageData, Split
from ringdance.data.pixels.decoding import Decoding, Pixels
from ringdance.data.pixels.frames import SQUARE, Frame
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.workers import Workers
from ringdance.utils import chunks, printable, warn

LARGEST_SIDE = 64
_SMALLEST_SIDE = 8
_MOST_BYTES = 4 * 2**30
_CHUNK_IMAGES = 500
_IMAGES_WORTH_A_WORKER = 5000


def small_size(data: FileData, decoding: Decoding, frame: Frame = SQUARE) -> int | None:
    """The height at which small images lose no detail, judged by a sample. None if they are large.

    The images are to have the proportions of `frame`, and get them by its mode.
    """
    return size_if_small(sampled_shapes(data, decoding), frame)


def size_if_small(images: Iterable[Sequence[int]], frame: Frame = SQUARE) -> int | None:
    """As `small_size`, from the height and the width of each of some images."""
    heights = []
    for height, width in images:
        if max(height, width) > LARGEST_SIDE:
            return None
        heights.append(_lossless_height(height, width, frame))
    return max(heights, default=None)


def _lossless_height(height: int, width: int, frame: Frame) -> int:
    at_full_width = math.ceil(width * frame.height / frame.width)
    if frame.mode == "crop":
        return max(_SMALLEST_SIDE, min(height, at_full_width))
    return max(_SMALLEST_SIDE, height, at_full_width)


def _bytes(data: FileData | ImageData, frame: Frame) -> int:
    return (len(data.train) + len(data.val) + len(data.test)) * frame.height * frame.width * 3


def fits_in_memory(data: FileData, size: int, frame: Frame = SQUARE) -> bool:
    """Whether the decoded images are few enough to be held in memory."""
    return _bytes(data, frame.at(size)) <= _MOST_BYTES


def into_memory(
    data: FileData,
    size: int,
    decoding: Decoding,
    max_broken: int | None,
    cores: int,
    frame: Frame = SQUARE,
) -> ImageData:
    """Decode the images into `frame`, at the height `size`. Broken ones are left out."""
    frame = frame.at(size)
    count = min(cores, (len(data.train) + len(data.val)) // _IMAGES_WORTH_A_WORKER)
    make_job = functools.partial(Renderer.for_batches, Rendering.into(frame, decoding))
    with Workers(make_job, count if count > 1 else 0) as workers:
        train = _decode(data.train, frame, workers, "training", max_broken)
        val = _decode(data.val, frame, workers, "validation", max_broken)
        test = _decode(data.test, frame, workers, "test", max_broken)
    mean, std = _statistics((train if len(train) else val).images)
    return ImageData(
        data.name,
        data.classes,
        mean,
        std,
        train,
        val,
        data.notes,
        data.digest,
        test,
        data.label_sets,
        data.val_is_test,
    )


def reframed(data: ImageData, frame: Frame) -> ImageData:
    """Give square images in memory the proportions of `frame`, as files of them would get."""
    if frame.is_square:
        return data
    frame = frame.at(_lossless_height(data.image_size, data.image_size, frame))
    require_memory(
        _bytes(data, frame),
        f"The images of {data.name} at {frame} pixels",
        "Give an --image-size that is closer to a square.",
    )
    render = Renderer.for_batches(Rendering.into(frame, Decoding()))

    def rendered(split: Split) -> Split:
        images, _ = render(list(map(View, split.images.numpy())))
        return replace(split, images=torch.from_numpy(images))

    return replace(
        data, train=rendered(data.train), val=rendered(data.val), test=rendered(data.test)
    )


def _decode(
    files: FileList,
    frame: Frame,
    workers: Workers[list[View], tuple[Pixels, Failures]],
    split: str,
    max_broken: int | None,
) -> Split:
    images, causes = np.empty((len(files), *frame.shape, 3), np.uint8), {}
    parts = chunks(range(len(files)), _CHUNK_IMAGES)
    results = workers.map([View(files.location(sample)) for sample in part] for part in parts)
    sound = np.ones(len(files), bool)
    for part, (pixels, failures) in zip(parts, results, strict=True):
        images[part.start : part.stop] = pixels
        for row, cause in failures.items():
            sound[part[row]], causes[str(files.location(part[row]))] = False, cause
    refuse_over_budget(causes, split, len(files), max_broken)
    for name, cause in causes.items():
        warn(f"{printable(name)} is left out: {cause}.")
    labels = torch.tensor(files.labels, dtype=torch.int64)
    return Split(torch.from_numpy(images), labels, files).select(sound)


def _statistics(images: torch.Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """From counts of each value, which are exact and so the same on every machine."""
    pixels, values = images.view(-1, 3), np.arange(256) / 255
    counts = [torch.bincount(pixels[:, channel], minlength=256).numpy() for channel in range(3)]
    means = [float(np.average(values, weights=count)) for count in counts]
    variances = [
        float(np.average((values - mean) ** 2, weights=count))
        for mean, count in zip(means, counts, strict=True)
    ]
    return tuple(round(m, 4) for m in means), tuple(max(0.01, round(v**0.5, 4)) for v in variances)

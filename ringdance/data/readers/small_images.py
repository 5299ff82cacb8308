"""Files of small images, decoded once into memory."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from ringdance.data.files.broken import refuse_over_budget
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.images import ImageData, Split
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Pixels
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.workers import Workers
from ringdance.utils import chunks, printable, warn

LARGEST_SIDE = 64
_SMALLEST_SIDE = 8
_MOST_BYTES = 4 * 2**30
_PROBES = 64
_CHUNK_IMAGES = 500
_IMAGES_WORTH_A_WORKER = 5000


def small_size(data: FileData, decoding: Decoding) -> int | None:
    """The side at which small images lose nothing, judged by a sample. None if they are large."""
    return size_if_small(_sampled_sides(data.train if len(data.train) else data.val, decoding))


def _sampled_sides(files: FileList, decoding: Decoding) -> Iterator[tuple[int, int]]:
    renderer = Renderer(Rendering(1, 1, decoding=decoding))
    for location in files.spread(_PROBES):
        with contextlib.suppress(BrokenImage):
            picture = renderer.open(location)
            yield picture.width, picture.height


def size_if_small(images: Iterable[Sequence[int]]) -> int | None:
    """As `small_size`, from the two sides of each of some images."""
    shorter = []
    for sides in images:
        if max(sides) > LARGEST_SIDE:
            return None
        shorter.append(min(sides))
    return max(_SMALLEST_SIDE, *shorter) if shorter else None


def fits_in_memory(data: FileData, size: int) -> bool:
    """Whether the decoded images are few enough to be held in memory."""
    return (len(data.train) + len(data.val) + len(data.test)) * size * size * 3 <= _MOST_BYTES


def into_memory(
    data: FileData, size: int, decoding: Decoding, max_broken: int | None, cores: int
) -> ImageData:
    """Images of another shape are resized and cut to the centre. Broken ones are left out."""
    count = min(cores, (len(data.train) + len(data.val)) // _IMAGES_WORTH_A_WORKER)
    make_job = functools.partial(Renderer.for_batches, Rendering(size, size, decoding=decoding))
    with Workers(make_job, count if count > 1 else 0) as workers:
        train = _decode(data.train, size, workers, "training", max_broken)
        val = _decode(data.val, size, workers, "validation", max_broken)
        test = _decode(data.test, size, workers, "test", max_broken)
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


def _decode(
    files: FileList,
    size: int,
    workers: Workers[list[View], tuple[Pixels, Failures]],
    split: str,
    max_broken: int | None,
) -> Split:
    images, causes = np.empty((len(files), size, size, 3), np.uint8), {}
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

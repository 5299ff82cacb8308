"""Data that the program makes: shapes that can be learnt, and noise for timing."""

from collections.abc import Callable

import numpy as np
import torch

from ringdance.data.images import ImageData, Split
from ringdance.data.order import Draw, sample_hashes

_MEAN, _STD = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
_DEMO_SIZE = 32
_DEMO_TRAIN_COUNT, _DEMO_VAL_COUNT = 2000, 500
_NOISE_POOL = 256
_CLASS_NAME_BYTES = 64  # A short string, and its place in a list.

# Whether a point is inside, by its distances from the centre in radii. All survive a mirror.
_SHAPES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "columns": lambda x, y: (np.maximum(abs(x), abs(y)) < 1) & (abs(x) > 0.45),
    "cross": lambda x, y: (np.maximum(abs(x), abs(y)) < 1) & (abs(abs(x) - abs(y)) < 0.3),
    "diamond": lambda x, y: abs(x) + abs(y) < 1,
    "disc": lambda x, y: np.hypot(x, y) < 1,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.85) < 0.15,
    "plus": lambda x, y: (np.maximum(abs(x), abs(y)) < 1) & (np.minimum(abs(x), abs(y)) < 0.25),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
    "rows": lambda x, y: (np.maximum(abs(x), abs(y)) < 1) & (abs(y) > 0.45),
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 1,
    "triangle": lambda x, y: (y < 1) & (2 * abs(x) < y + 1),
}


def demo_data() -> ImageData:
    """Ten bright shapes on dark, noisy ground. The same pictures in every run."""
    train, val = _draw_shapes(_DEMO_TRAIN_COUNT, seed=0), _draw_shapes(_DEMO_VAL_COUNT, seed=1)
    return ImageData("demo", list(_SHAPES), _MEAN, _STD, train, val)


def _draw_shapes(count: int, seed: int) -> Split:
    def uniform(stream: int, low: float, high: float, *shape: int) -> np.ndarray:
        hashes = sample_hashes(seed, stream, Draw.DEMO, count * int(np.prod(shape)))
        return (low + (high - low) * (hashes / 2.0**64)).reshape(count, *shape)

    line = np.arange(_DEMO_SIZE) - (_DEMO_SIZE - 1) / 2
    radius = uniform(0, 8, 12, 1, 1)
    x = (line[None, None, :] - uniform(1, -3, 3, 1, 1)) / radius
    y = (line[None, :, None] - uniform(2, -3, 3, 1, 1)) / radius
    labels = np.arange(count) % len(_SHAPES)
    inside = np.empty((count, _DEMO_SIZE, _DEMO_SIZE, 1), bool)
    for label, shape in enumerate(_SHAPES.values()):
        inside[labels == label, ..., 0] = shape(x[labels == label], y[labels == label])
    ink, ground = (
        uniform(s, low, low + 85, 1, 1, 3).astype(np.uint8) for s, low in ((3, 130), (4, 0))
    )
    noise = uniform(5, 0, 40, _DEMO_SIZE, _DEMO_SIZE, 1).astype(np.uint8)
    return Split(torch.from_numpy(np.where(inside, ink, ground) + noise), torch.from_numpy(labels))


def synthetic_bytes(
    train_count: int, class_count: int, image_size: int, image_width: int | None = None
) -> int:
    """The least memory that `synthetic_data` takes: its images, labels and class names."""
    images = _NOISE_POOL * image_size * (image_width or image_size) * 3
    return images + train_count * torch.int64.itemsize + class_count * _CLASS_NAME_BYTES


def synthetic_data(
    train_count: int, class_count: int, image_size: int, image_width: int | None = None
) -> ImageData:
    """Noise with random labels. A small pool of images is repeated, whatever the count."""
    generator = torch.Generator().manual_seed(0)
    shape = (_NOISE_POOL, image_size, image_width or image_size, 3)
    pool = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    train, val = (
        Split(pool, torch.randint(class_count, (count,), generator=generator))
        for count in (train_count, min(train_count, _NOISE_POOL))
    )
    classes = [str(index) for index in range(class_count)]
    return ImageData("synthetic", classes, _MEAN, _STD, train, val)

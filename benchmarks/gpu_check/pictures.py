"""Generated JPEGs, since a GPU host may have no data set and no network."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_CLASSES = ("red", "green", "blue")
_IMAGES_PER_CLASS = {"train": 32, "val": 5}


def _smooth(random: np.random.Generator, width: int, height: int) -> NDArray[np.uint8]:
    """Soft patches of colour, with values up to about 150."""
    coarse = Image.fromarray(random.integers(0, 150, (5, 7, 3), np.uint8))
    return np.array(coarse.resize((width, height), Image.Resampling.BILINEAR))


def write_coloured_classes(folder: Path) -> None:
    """Writes `train` and `val` folders that are easy to learn: the class is the main colour."""
    random = np.random.default_rng(0)
    for split, count in _IMAGES_PER_CLASS.items():
        for channel, name in enumerate(_CLASSES):
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = _smooth(random, 100 + 3 * number, 130 - number)
                pixels[..., channel] += 100
                Image.fromarray(pixels).save(folder / split / name / f"{number}.jpg")


def write_imagenet_sized(folder: Path, count: int) -> None:
    """Writes JPEGs of 500 x 375 pixels. Their grain brings them near ImageNet's size, to 97 kB."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = _smooth(random, 500, 375) + random.integers(0, 70, (375, 500, 1), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)

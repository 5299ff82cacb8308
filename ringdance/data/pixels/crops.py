"""Which part of an image a view shows."""

import math
from random import Random
from typing import NamedTuple

_WIDEST_RATIO = 4 / 3
_ATTEMPTS = 10


class Box(NamedTuple):
    """A part of an image, by its edges in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top


def centre_box(width: int, height: int, resize: int, crop: int) -> Box:
    """What torchvision's Resize(resize) and CenterCrop(crop) keep, with their rounding."""
    edges = []
    for side in (width, height):
        resized = resize * side // min(width, height)
        start = round((resized - crop) / 2)
        edges.append((start * side / resized, (start + crop) * side / resized))
    (left, right), (top, bottom) = edges
    return Box(left, top, right, bottom)


def random_box(width: int, height: int, min_area: float, random: Random) -> Box:
    """A box of RandomResizedCrop's distribution. `min_area` is a share of the image."""
    # Only Random.random() is promised to give the same numbers in every Python.
    for _ in range(_ATTEMPTS):
        area = width * height * (min_area + (1 - min_area) * random.random())
        ratio = _WIDEST_RATIO ** (2 * random.random() - 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int(random.random() * (width - across + 1))
            top = int(random.random() * (height - down + 1))
            return Box(left, top, left + across, top + down)
    across = min(width, round(height * _WIDEST_RATIO))
    down = min(height, round(width * _WIDEST_RATIO))
    left, top = (width - across) // 2, (height - down) // 2
    return Box(left, top, left + across, top + down)

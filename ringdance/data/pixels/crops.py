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


def centre_box(
    width: int, height: int, resize: int, crop: int, crop_width: int | None = None
) -> Box:
    """What torchvision's Resize(resize) and CenterCrop(crop) keep, with their rounding.

    With `crop_width`, the two sizes are heights. The image is then resized until it just covers a
    rectangle of the crop's proportions that is `resize` high.
    """
    crop_width = crop_width or crop
    resize_width = round(resize * crop_width / crop)
    is_wider = width * resize >= height * resize_width
    new_side, old_side = (resize, height) if is_wider else (resize_width, width)
    edges = []
    for side, kept in ((width, crop_width), (height, crop)):
        resized = new_side * side // old_side
        start = round((resized - kept) / 2)
        edges.append((start * side / resized, (start + kept) * side / resized))
    (left, right), (top, bottom) = edges
    return Box(left, top, right, bottom)


def random_box(width: int, height: int, min_area: float, random: Random, aspect: float = 1) -> Box:
    """A box of RandomResizedCrop's distribution. `min_area` is a share of the image.

    The box's width divided by its height is from 3/4 to 4/3 of `aspect`.
    """
    # Only Random.random() is promised to give the same numbers in every Python.
    for _ in range(_ATTEMPTS):
        area = width * height * (min_area + (1 - min_area) * random.random())
        ratio = aspect * _WIDEST_RATIO ** (2 * random.random() - 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int(random.random() * (width - across + 1))
            top = int(random.random() * (height - down + 1))
            return Box(left, top, left + across, top + down)
    across = min(width, max(1, round(height * _WIDEST_RATIO * aspect)))
    down = min(height, max(1, round(width * _WIDEST_RATIO / aspect)))
    left, top = (width - across) // 2, (height - down) // 2
    return Box(left, top, left + across, top + down)

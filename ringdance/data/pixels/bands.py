"""A picture's values as its file has them, and their way to RGB bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ringdance.data.pixels.value_range import Extent, PixelRange, measure, range_of_picture


@dataclass(frozen=True)
class Bands:
    """`colours` is H x W x 1 or H x W x 3, of any type, and `alpha` is H x W bytes.

    `no_data` is the value that the file declares as no measurement. `dropped` counts the file's
    bands that are in neither array.
    """

    colours: NDArray[Any]
    alpha: NDArray[np.uint8] | None = None
    white_is_zero: bool = False
    no_data: float | None = None
    dropped: int = 0

    def extent(self) -> Extent | None:
        """Measure the colours. Returns None if there are none."""
        visible = self.colours
        if self.alpha is not None and not self.alpha.all():
            visible = np.where(self.alpha[..., None] > 0, visible, np.nan)
        return measure(visible, self.no_data)

    def to_image(self, pixel_range: PixelRange | None) -> Image.Image:
        """Make an image of 8 bits. Colours that are bytes already stay as they are."""
        levels = self.colours
        if levels.dtype != np.uint8:
            levels = scaled(levels, pixel_range or range_of_picture(self.extent()))
        if self.white_is_zero:
            levels = 255 - levels
        if self.colours.dtype.kind == "f":
            levels[np.isnan(self.colours)] = 0
        if self.no_data is not None:
            levels[self.colours == self.no_data] = 0
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if self.alpha is not None:
            image = image.convert("RGB")
            image.putalpha(Image.fromarray(self.alpha))
        return image


@dataclass(frozen=True)
class BandFile:
    """The header of a file that Pillow would misread, and the function that reads its values.

    `depth`, such as "16-bit", is None unless the values take a range. `orientation` is a TIFF's.
    """

    size: tuple[int, int]
    depth: str | None
    read: Callable[[], Bands]
    orientation: int = 1
    has_further_bands: bool = False
    has_further_pages: bool = False


def describe_depth(kind: str, bits: int) -> str:
    """Name a type of values. `kind` is numpy's letter for it."""
    return {"f": f"{bits}-bit float", "i": f"signed {bits}-bit"}.get(kind, f"{bits}-bit")


def scaled(values: NDArray[Any], pixel_range: PixelRange) -> NDArray[np.uint8]:
    """Map a range linearly to 0 to 255, and clip what lies outside. NaN becomes 0."""
    low, high = pixel_range
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.subtract(values, low, dtype=np.result_type(values.dtype, np.float32))
        levels *= 255 / (high - low)
        np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)
    return np.rint(levels, out=levels).astype(np.uint8)


def at_full_scale(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """As bytes, for values whose scale their type fixes, such as opacity and ink."""
    if values.dtype == np.uint8 and bits == 8:
        return values
    if values.dtype.kind == "f":
        return scaled(values, (0, 1))
    lowest = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
    return scaled(values, (lowest, lowest + 2**bits - 1))


def is_opacity(alpha: NDArray[np.uint8]) -> bool:
    """Whether a band that is marked as alpha is that. Aerial pictures have infrared there.

    Most of what a real one shows at all is fully opaque.
    """
    return bool(2 * np.count_nonzero(alpha == 255) > np.count_nonzero(alpha))

"""Choosing the values that become black and white in pictures of more than 8 bits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PixelRange = tuple[float, float]
"""The values that become black and white."""

_USUAL_RANGES = (
    (0, 1),
    (-1, 1),
    *((0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
    (-(2**15), 2**15 - 1),
    (0, 2**32 - 1),
    (-(2**31), 2**31 - 1),
)
# What programs write where they have no measurement, often without saying so in the file.
_NO_DATA_VALUES = (-999, -9999, -99999, -32767, -32768, -(2**31))
_LARGEST_MEASUREMENT = 1e30
_SAMPLED_VALUES = 10_000
_STRAY_PIXELS = 0.02
_STRAY_FILES = 0.05


class Extent(NamedTuple):
    """A picture's values, without those that stand for no data.

    `low` and `high` leave out hot and dead pixels, and `least` and `most` do not. `ceiling` is the
    type's largest value if it occurs. It may mean white or no data, so the others leave it out.
    """

    low: float
    high: float
    least: float
    most: float
    ceiling: float | None
    sample: NDArray[np.floating[Any]]


def measure(values: NDArray[Any], no_data: float | None = None) -> Extent | None:
    """Measure H x W x C values. Returns None if none of them is a measurement."""
    floats = values.astype(np.result_type(values.dtype, np.float32))
    is_absent = ~(np.abs(floats) < _LARGEST_MEASUREMENT)
    if values.dtype.kind != "u":
        is_absent |= np.isin(values, _NO_DATA_VALUES)
    if no_data is not None:
        is_absent |= values == no_data
    sample = _sample(floats[~is_absent])
    if not sample.size:
        return None
    ceiling = None
    if values.dtype.kind in "iu":
        is_at_ceiling = ~is_absent & (values == np.iinfo(values.dtype).max)
        ceiling = float(np.iinfo(values.dtype).max) if is_at_ceiling.any() else None
        is_absent |= is_at_ceiling
    if ceiling and is_absent.all():
        return Extent(ceiling, ceiling, ceiling, ceiling, ceiling, sample)
    floats[is_absent] = np.nan
    present = floats[~is_absent]
    low, high = np.quantile(_sample(present), (_STRAY_PIXELS, 1 - _STRAY_PIXELS))
    # A small object counts however few pixels it has, unlike a hot pixel or a dead column.
    low = np.fmin.reduce(_over_patches(np.maximum, floats), axis=None, initial=low)
    high = np.fmax.reduce(_over_patches(np.minimum, floats), axis=None, initial=high)
    low, high = _with_near_values(low, high, present)
    return Extent(low, high, float(present.min()), float(present.max()), ceiling, sample)


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    step = max(1, values.size // _SAMPLED_VALUES)
    while values.size and math.gcd(step, values.size) > 1:  # Or it may see only one band.
        step += 1
    return values[::step].copy()


def _over_patches(extreme: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    """The minimum or the maximum of each patch of 3 x 3 pixels."""
    rows = extreme(extreme(values[:-2], values[1:-1]), values[2:])
    return extreme(extreme(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def _with_near_values(low: float, high: float, values: NDArray[Any]) -> PixelRange:
    """Widen a range to the values that lie no further outside than it is wide."""
    width = high - low
    is_near = (values >= low - width) & (values <= high + width)
    least, most = values.min(initial=low, where=is_near), values.max(initial=high, where=is_near)
    return float(least), float(most)


def range_of_data_set(extents: Sequence[Extent]) -> PixelRange:
    """One range for all pictures: a usual one if they fill half of it, or else their own."""
    low, high = _bulk(extents)
    for black, white in _USUAL_RANGES:
        if black <= low and high <= white and 2 * (high - low) >= white - black:
            return float(black), float(white)
    return _rounded(low, high) if low < high else _range_that_holds(low, high)


def range_of_picture(extent: Extent | None) -> PixelRange:
    """For a picture that comes without a range: the first usual one that shows it."""
    return _range_that_holds(*_bulk([extent])) if extent else (0.0, 1.0)


def _bulk(extents: Sequence[Extent]) -> PixelRange:
    """Where the values of nearly all files lie. One odd file must not darken the others."""
    ceiling = max(extent.ceiling or -math.inf for extent in extents)
    extents = [extent for extent in extents if extent.low != extent.ceiling] or extents
    lows, highs = np.array([(extent.low, extent.high) for extent in extents]).T
    low = float(np.quantile(lows, _STRAY_FILES, method="lower"))
    high = float(np.quantile(highs, 1 - _STRAY_FILES, method="higher"))
    low, high = _with_near_values(low, high, np.concatenate([lows, highs]))
    if low == high:  # Single points on a flat ground are all that these pictures show.
        low, high = min(extent.least for extent in extents), max(extent.most for extent in extents)
    if low == high or ceiling - high <= 2 * (high - low):
        high = max(high, ceiling)
    return low, high


def _range_that_holds(low: float, high: float) -> PixelRange:
    for black, white in _USUAL_RANGES:
        is_visible = 16 * max(-low, high) >= white
        if black <= low and high <= white and is_visible:
            return float(black), float(white)
    if low == high:
        return (min(low, 0.0), max(high, 0.0)) if high else (0.0, 1.0)
    return _rounded(low, high)


def _rounded(low: float, high: float) -> PixelRange:
    """To numbers that a user can read and type. They move by a 2,000th of the range at most."""
    digits = 3 - math.floor(math.log10(high - low))
    return round(low, digits) + 0.0, round(high, digits) + 0.0  # The sum turns -0.0 into 0.0.

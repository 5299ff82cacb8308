"""Which samples a rank sees in a step, and their random numbers: pure functions of the position.

The numbers come from a hash and not from a library's generator, whose stream may change between
versions. Changing anything here changes the course of every stored run.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Draw(IntEnum):
    """What a number is drawn for. Each purpose has a stream of its own."""

    ORDER = 0
    CROP_ROW = 1
    CROP_COLUMN = 2
    FLIP = 3
    DEMO = 4
    VIEW = 5
    ERASE = 6
    MIX = 7
    STAND_IN = 8
    HOLD_OUT = 9
    PACK = 10
    CUTOUT_ROW = 11
    CUTOUT_COLUMN = 12
    FIXED_ITEM = 13
    HOLD_OUT_TEST = 14
    BALANCE = 15
    BRIGHTNESS = 16
    CONTRAST = 17


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step, which maps 64-bit numbers one to one."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hashes_at(seed: int, epoch: int, draw: Draw, samples: NDArray[Any]) -> NDArray[np.uint64]:
    """A different 64-bit number for each of `samples`."""
    key = np.zeros(1, np.uint64)
    for part in (seed, epoch, draw):
        key = _mix(key ^ np.uint64(part))
    return _mix(samples.astype(np.uint64, copy=False) + key[0])


def sample_hashes(seed: int, epoch: int, draw: Draw, count: int) -> NDArray[np.uint64]:
    """For the samples 0 to `count` - 1."""
    return hashes_at(seed, epoch, draw, np.arange(count, dtype=np.uint64))


def integers_at(
    seed: int, epoch: int, draw: Draw, samples: NDArray[Any], below: int
) -> NDArray[np.int64]:
    """Return a number from 0 to `below` - 1 for each of `samples`."""
    return (hashes_at(seed, epoch, draw, samples) % np.uint64(below)).astype(np.int64)


def sample_integers(seed: int, epoch: int, draw: Draw, count: int, below: int) -> NDArray[np.int64]:
    """As `integers_at`, for the samples 0 to `count` - 1."""
    return integers_at(seed, epoch, draw, np.arange(count), below)


def epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.intp]:
    """Return the order in which an epoch shows its `count` samples."""
    return np.argsort(sample_hashes(seed, epoch, Draw.ORDER, count))


def epoch_views(seed: int, epoch: int, count: int, repeats: int) -> NDArray[np.int64]:
    """The epoch's `count` views. View v shows sample v mod `count`, with draws of its own.

    With repeats, the first samples of the order come several times in a row, and the rest not.
    """
    order = epoch_order(seed, epoch, count)
    if repeats == 1:
        return order
    return (order[: -(-count // repeats), None] + count * np.arange(repeats)).reshape(-1)[:count]


class Share(NamedTuple):
    """One rank's `samples` and `views` (steps x batch) of an epoch, and each step's image size."""

    seed: int
    epoch: int
    samples: NDArray[np.int64]
    views: NDArray[np.int64]
    sizes: list[int]


def even_part(whole: range, index: int, parts: int) -> range:
    """One of `parts` consecutive parts of `whole`, whose sizes differ by at most one."""
    size, longer = divmod(len(whole), parts)
    start = index * size + min(index, longer)
    return whole[start : start + size + (index < longer)]


@dataclass(frozen=True)
class BatchPlan:
    """How a global batch is cut among the ranks, and on each rank into forward passes."""

    global_size: int
    largest_pass: int
    ranks: int

    @property
    def passes(self) -> int:
        """The same on all ranks, since a forward pass may hold collectives."""
        return -(-self.global_size // (self.ranks * self.largest_pass))

    def positions(self, rank: int) -> list[range]:
        """For each of the rank's passes, its positions within the global batch."""
        share = even_part(range(self.global_size), rank, self.ranks)
        return [even_part(share, index, self.passes) for index in range(self.passes)]

    @property
    def pass_sizes(self) -> list[int]:
        """The sizes that occur on any rank, smallest first."""
        whole = range(self.global_size)
        # The first part of a cut is the longest, and the last the shortest.
        shares = [even_part(whole, rank, self.ranks) for rank in (0, self.ranks - 1)]
        ends = (0, self.passes - 1)
        return sorted({len(even_part(share, end, self.passes)) for share in shares for end in ends})

"""Which samples a rank sees in a step, and their random numbers: pure functions of the position.

The numbers come from a hash and not from a library's generator, whose stream may change between
versions. Changing anything here changes the course of every stored run.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Draw(IntEnum):
    """What a number is drawn for. Each purpose has a stream of its own."""

    ORDER = 0
    CROP_ROW = 1
    CROP_COLUMN = 2
    FLIP = 3
    DEMO = 4


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step, which maps 64-bit numbers one to one."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sample_hashes(seed: int, epoch: int, draw: Draw, count: int) -> NDArray[np.uint64]:
    """A different 64-bit number for each of the samples 0 to `count` - 1."""
    key = np.zeros(1, np.uint64)
    for part in (seed, epoch, draw):
        key = _mix(key ^ np.uint64(part))
    return _mix(np.arange(count, dtype=np.uint64) + key[0])


def sample_integers(seed: int, epoch: int, draw: Draw, count: int, below: int) -> NDArray[np.int64]:
    return (sample_hashes(seed, epoch, draw, count) % np.uint64(below)).astype(np.int64)


def epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.intp]:
    return np.argsort(sample_hashes(seed, epoch, Draw.ORDER, count))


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
        return sorted({len(p) for rank in (0, self.ranks - 1) for p in self.positions(rank)})

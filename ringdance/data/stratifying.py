"""Choosing whole groups of images so that they hold about the same fraction of every class.

A resumed run draws its splits again, so any change here changes the splits of stored runs.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# These bound the work of improving the first choice. Data that is large enough to meet them is
# well stratified by the first choice alone.
_MOST_CANDIDATES = 100_000
_MOST_TRIES_IN_A_ROUND = 3000
_MOST_ROUNDS = 30
_LARGE_SHARE = 0.25  # Of the held-out images.


def choose_groups(
    counts: sparse.csr_array, fraction: float, keys: NDArray[np.uint64]
) -> NDArray[np.bool_]:
    """Choose the groups to hold out. No class loses all of its images.

    Args:
        counts: The number of images that each group has of each class (G x C). No row is empty.
        fraction: The share of each class that should be held out.
        keys: A random number for each group.
    """
    order = np.argsort(keys)
    totals = counts.sum(axis=0)
    chosen = _evenly_by_rarest_class(counts, totals, fraction, order, keys[0] / 2.0**64)
    # One large group would skew the classes and decide the score, so small groups are tried first.
    sizes = counts.sum(axis=1)
    is_small = sizes <= _LARGE_SHARE * fraction * sizes.sum()
    chosen &= is_small
    _leave_each_class_a_group(counts, totals, chosen)
    goal = _Goal.of(totals, fraction)
    for candidates in (order[is_small[order]], order):
        _improve(counts, goal, chosen, candidates[:_MOST_CANDIDATES])
    return chosen


def _evenly_by_rarest_class(
    counts: sparse.csr_array,
    totals: NDArray[np.int64],
    fraction: float,
    order: NDArray[np.intp],
    offset: float,
) -> NDArray[np.bool_]:
    """Line the groups up by their rarest class, and take them at even distances."""
    rarity = np.argsort(np.argsort(totals, kind="stable"))
    rarest = np.minimum.reduceat(rarity[counts.indices], counts.indptr[:-1])
    line = order[np.argsort(rarest[order], kind="stable")]
    taken_so_far = np.floor(np.arange(len(line) + 1) * fraction + offset)
    chosen = np.empty(len(line), bool)
    chosen[line] = np.diff(taken_so_far) > 0
    return chosen


def _leave_each_class_a_group(
    counts: sparse.csr_array, totals: NDArray[np.int64], chosen: NDArray[np.bool_]
) -> None:
    is_emptied = (_held(counts, chosen) == totals) & (totals > 0)
    if is_emptied.any():
        groups_of_class = counts[:, np.flatnonzero(is_emptied)].tocsc()
        chosen[groups_of_class.indices[groups_of_class.indptr[:-1]]] = False


def _held(counts: sparse.csr_array, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
    return counts.T @ chosen.astype(np.int64)


@dataclass(frozen=True)
class _Goal:
    """`wanted` of each class's `totals` should be held out."""

    totals: NDArray[np.int64]
    wanted: NDArray[np.float64]
    cost_of_absence: float

    @classmethod
    def of(cls, totals: NDArray[np.int64], fraction: float) -> "_Goal":
        # A class that is not scored at all is worse than one that is scored a little too often.
        cost_of_absence = max(2.0, fraction * float(np.median(totals)))
        return cls(totals, np.maximum(totals * fraction, 1.0), cost_of_absence)

    def cost(self, classes: NDArray[np.integer], held: NDArray[np.int64]) -> NDArray[np.float64]:
        """Pearson's chi-squared term of holding out `held` images of each of `classes`."""
        wanted = self.wanted[classes]
        cost = (held - wanted) ** 2 / wanted + self.cost_of_absence * (held == 0)
        return np.where(held == self.totals[classes], np.inf, cost)


def _improve(
    counts: sparse.csr_array, goal: _Goal, chosen: NDArray[np.bool_], candidates: NDArray[np.intp]
) -> None:
    """Move one group after another to the other side, for as long as that lowers the cost."""
    held, own = _held(counts, chosen), counts[candidates]
    sizes = np.diff(own.indptr)

    def gains(classes: NDArray[np.integer], change: NDArray[np.int64]) -> NDArray[np.float64]:
        return goal.cost(classes, held[classes]) - goal.cost(classes, held[classes] + change)

    for _ in range(_MOST_ROUNDS):
        changes = own.data * np.repeat(np.where(chosen[candidates], -1, 1), sizes)
        rows = np.repeat(np.arange(len(candidates)), sizes)
        promising = np.flatnonzero(np.bincount(rows, gains(own.indices, changes)) > 1e-9)
        if not len(promising):
            return
        for row in promising[:_MOST_TRIES_IN_A_ROUND].tolist():
            entries = slice(own.indptr[row], own.indptr[row + 1])
            classes, change = own.indices[entries], changes[entries]
            if math.fsum(gains(classes, change)) > 1e-9:  # Earlier moves may have done its work.
                held[classes] += change
                chosen[candidates[row]] ^= True

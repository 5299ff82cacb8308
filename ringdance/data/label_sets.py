"""The labels of multi-label data, in which an image has any number of classes.

Each distinct set of classes gets a number, and a sample's label is that number. So lists of files,
loaders and packs hold one integer for each sample, whatever the kind of data.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class LabelSets:
    """Set k has the class numbers `members[starts[k] : starts[k + 1]]`. It may be empty."""

    starts: NDArray[np.int64]
    members: NDArray[np.int32]

    @classmethod
    def of(cls, sets: Iterable[Iterable[int]]) -> Self:
        """Make the sets from the class numbers of each."""
        rows = [sorted(members) for members in sets]
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        return cls(starts, np.array([member for row in rows for member in row], np.int32))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def classes_of(self, label: int) -> list[int]:
        """Return the class numbers in one set."""
        return self.members[self.starts[label] : self.starts[label + 1]].tolist()

    def as_lists(self) -> list[list[int]]:
        """Return what `of` takes."""
        return [self.classes_of(label) for label in range(len(self))]

    def pairs(self, labels: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """List each class of each of `labels`: the position in `labels`, and the class."""
        labels = np.asarray(labels, np.int64)
        starts = self.starts[labels]
        sizes = self.starts[labels + 1] - starts
        rows = np.repeat(np.arange(len(labels)), sizes)
        within_set = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return rows, self.members[starts[rows] + within_set]

    def multi_hot(self, labels: ArrayLike, class_count: int) -> NDArray[np.bool_]:
        """Return for each of `labels` which classes it has (N x C)."""
        labels = np.asarray(labels)
        table = np.zeros((len(labels), class_count), bool)
        table[self.pairs(labels)] = True
        return table

    def class_counts(self, labels: ArrayLike, class_count: int) -> NDArray[np.int64]:
        """Count how many of `labels` have each class."""
        uses = np.bincount(np.asarray(labels), minlength=len(self))
        weights = np.repeat(uses, np.diff(self.starts))
        return np.bincount(self.members, weights, class_count).astype(np.int64)

"""The scores that follow from three counts for each class. They need no confusion matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Values = NDArray[np.float64]


class Tallies(NamedTuple):
    """For each class: its `true_positives`, the images `predicted` to have it, and those that do.

    The scores are in percent. One whose denominator is zero is 0, as with scikit-learn's
    `zero_division=0`.
    """

    true_positives: Counts
    predicted: Counts
    support: Counts

    @property
    def precision(self) -> Values:
        """The share of each class's predictions that are right."""
        return 100 * self.true_positives / np.maximum(self.predicted, 1)

    @property
    def recall(self) -> Values:
        """The share of each class's images that are found."""
        return 100 * self.true_positives / np.maximum(self.support, 1)

    @property
    def f1(self) -> Values:
        """The harmonic mean of each class's precision and recall."""
        return 200 * self.true_positives / np.maximum(self.predicted + self.support, 1)


def tally_answers(labels: Counts, answers: Counts, class_count: int) -> Tallies:
    """Count the `answers` (N) for images that have one of the `labels` (N) each."""
    return Tallies(
        np.bincount(labels[labels == answers], minlength=class_count),
        np.bincount(answers, minlength=class_count),
        np.bincount(labels, minlength=class_count),
    )


def tally_sets(targets: NDArray[np.bool_], present: NDArray[np.bool_]) -> Tallies:
    """Count the classes that were found `present` (N x C) against the `targets` (N x C)."""
    return Tallies((targets & present).sum(0), present.sum(0), targets.sum(0))

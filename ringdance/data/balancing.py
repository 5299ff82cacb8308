"""An epoch in which all classes come equally often: a pure function of (seed, epoch)."""

import numpy as np
from numpy.typing import NDArray

from ringdance.data.label_sets import LabelSets
from ringdance.data.order import Draw, hashes_at, sample_hashes


def balanced_views(
    seed: int, epoch: int, labels: NDArray[np.integer], label_sets: LabelSets | None, repeats: int
) -> NDArray[np.int64]:
    """As `epoch_views`, with an equal part of the epoch for each class.

    Within a class the images take turns, so none comes a third time before all have come twice.
    Each time that an image comes, it is another view with an augmentation of its own.
    """
    count = len(labels)
    wanted = -(-count // repeats)
    hashes = sample_hashes(seed, epoch, Draw.BALANCE, count + 1)
    shuffled = np.argsort(hashes[:count])
    line = shuffled[np.argsort(labels[shuffled], kind="stable")]
    # Systematic sampling: the images lie end to end, and are picked at even distances.
    ends = np.cumsum(_weights_of_labels(labels, label_sets)[labels[line]])
    points = (np.arange(wanted) + hashes[count] / 2.0**64) * (ends[-1] / wanted)
    picks = np.searchsorted(ends, points, side="right").clip(max=count - 1)
    earlier_picks = np.arange(wanted) - np.searchsorted(picks, picks)
    views = line[picks] + count * repeats * earlier_picks
    views = views[np.argsort(hashes_at(seed, epoch, Draw.ORDER, views))]
    return (views[:, None] + count * np.arange(repeats)).reshape(-1)[:count]


def _weights_of_labels(
    labels: NDArray[np.integer], label_sets: LabelSets | None
) -> NDArray[np.float64]:
    """The chance of an image with each label, if a class is drawn and then one of its images."""
    if label_sets is None:
        return 1 / np.bincount(labels).clip(min=1)
    sets, classes = label_sets.pairs(np.arange(len(label_sets)))
    shares = 1 / label_sets.class_counts(labels, 0).clip(min=1)
    weights = np.bincount(sets, shares[classes], len(label_sets)).astype(np.float64)
    # The images without any label count as one more class.
    is_empty = np.diff(label_sets.starts) == 0
    weights[is_empty] = 1 / max(1, int(is_empty[labels].sum()))
    return weights

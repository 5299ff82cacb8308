"""AUC, average precision and the best cut for F1, from how each class's scores order the images.

All three follow from how many negatives lie above each positive, and how many tie with it. So the
ranks exchange only the positives' scores and those counts, and never all N x C scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.objectives.tallies import Counts, Values
from ringdance.parallel import Group

MOST_RANKED_VALUES = 2**26
"""AUC and average precision keep 8 bytes for each image and class. This is the default limit."""

# The scores go to the host in pieces of this many. So a GPU holds little, and seldom waits.
_PIECE_VALUES = 2**22


@dataclass(frozen=True)
class Ranking:
    """How well each class's scores put its images first. Each array has one entry for each class.

    Attributes:
        support: The number of images that have the class.
        auc: The area under the ROC curve in percent, or NaN without positives or negatives.
        average_precision: In percent, or NaN without positives.
        precision_bias: How much of that comes from each positive counting itself among the images
            that are found. It makes the average precision of a small class too high.
        best_cut: The lowest score that is accepted where F1 is highest, or NaN without positives.
    """

    support: Counts
    auc: Values
    average_precision: Values
    precision_bias: Values
    best_cut: Values


class ScoreTable:
    """Keeps this rank's scores on the host, by class.

    They are softmax probabilities in float64 where images have one label each, and otherwise the
    logits, whose order a sigmoid could only blur by rounding.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._waiting_values = 0
        self._pieces: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def add(self, logits: Tensor, targets: Tensor) -> None:
        """Keep a batch's `logits` (N x C) and its `targets`: labels (N), or 0 and 1 (N x C)."""
        # A copy, since the loader may use the batch's memory again.
        self._waiting.append((logits, targets.clone() if targets.ndim == 1 else targets.bool()))
        self._waiting_values += logits.numel()
        if self._waiting_values >= _PIECE_VALUES:
            self._move_to_host()

    def _move_to_host(self) -> None:
        if not self._waiting:
            return
        scores, targets = (torch.cat(parts) for parts in zip(*self._waiting, strict=True))
        self._waiting, self._waiting_values = [], 0
        if targets.ndim == 1:
            scores = scores.double().softmax(1)
        self._pieces.append((_by_class(scores), _by_class(targets)))

    @property
    def pieces(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """The scores (C x N) with their labels (N) or targets (C x N), in pieces of some images."""
        self._move_to_host()
        return self._pieces

    def ranking(self, group: Group) -> Ranking:
        """Score each class over all ranks' images. All ranks call it.

        If any score is NaN, the images have no order, and all results but `support` are NaN.
        """
        positives = _Positives.of_all_ranks(self.pieces, group)
        auc, precision, bias, cut = np.full((4, len(positives.support)), np.nan)
        if positives.has_nan or not len(positives.scores):
            return Ranking(positives.support, auc, precision, bias, cut)
        counts = np.zeros((2, len(positives.scores)), np.int64)
        present = np.flatnonzero(positives.support)
        for number, negatives in self.negatives(present):
            span = positives.span(number)
            counts[:, span] = _count_negatives(positives.scores[span], negatives)
        group.sum_(torch.from_numpy(counts))

        for number in present.tolist():
            span = positives.span(number)
            scores, (above, at_least) = positives.scores[span], counts[:, span]
            pairs = len(scores) * (positives.image_count - len(scores))
            if pairs:  # A tie counts as half a pair in the wrong order.
                auc[number] = 100 * (1 - (above + at_least).sum() / (2 * pairs))
            # With a cut at each positive's score, this many positives are accepted.
            found = len(scores) - np.searchsorted(scores, scores, "left")
            precision[number] = 100 * (found / (found + at_least)).mean()
            of_others = 1 - at_least / np.maximum(found - 1 + at_least, 1)
            bias[number] = precision[number] - 100 * of_others.mean()
            cut[number] = scores[np.argmax(found / (found + at_least + len(scores)))]
        return Ranking(positives.support, auc, precision, bias, cut)

    def negatives(self, classes: Counts) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield each of the `classes`, with its scores for this rank's images that lack it."""
        pieces = self.pieces
        image_count = sum(scores.shape[1] for scores, _ in pieces)
        if not image_count:
            return
        block_size = max(1, _PIECE_VALUES // image_count)
        for start in range(0, len(classes), block_size):
            block = classes[start : start + block_size]
            rows = np.hstack([scores[block] for scores, _ in pieces])
            lacking = np.hstack([_lacks(targets, block) for _, targets in pieces])
            for number, row, is_negative in zip(block, rows, lacking, strict=True):
                yield number, row[is_negative]


def _by_class(values: Tensor) -> NDArray[Any]:
    return values.t().contiguous().cpu().numpy()


def _lacks(targets: NDArray[Any], classes: Counts) -> NDArray[np.bool_]:
    if targets.ndim == 1:
        return targets != classes[:, None]
    return ~targets[classes]


def _count_negatives(positives: NDArray[Any], negatives: NDArray[Any]) -> Counts:
    """For each of the sorted `positives`, count the negatives above it, and those not below it."""
    rivals = np.sort(negatives[negatives >= positives[0]])  # A good model leaves few to sort.
    below = [np.searchsorted(rivals, positives, side) for side in ("right", "left")]
    return len(rivals) - np.stack(below)


@dataclass(frozen=True)
class _Positives:
    """The `scores` that all ranks' images have for their own classes, by class and then rising."""

    scores: NDArray[Any]
    support: Counts
    ends: Counts
    image_count: int
    has_nan: bool

    @classmethod
    def of_all_ranks(
        cls, pieces: list[tuple[NDArray[Any], NDArray[Any]]], group: Group
    ) -> "_Positives":
        own = []
        for scores, targets in pieces:
            places = (targets, np.arange(len(targets))) if targets.ndim == 1 else targets.nonzero()
            own.append((places[0], scores[places], scores.shape, np.isnan(scores).any()))
        parts = [part for of_one_rank in group.allgather_object(own) for part in of_one_rank]
        if not parts:
            return cls(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64), 0, False)
        class_parts, score_parts, shapes, nan_marks = zip(*parts, strict=True)
        classes, scores = np.concatenate(class_parts), np.concatenate(score_parts)
        support = np.bincount(classes, minlength=shapes[0][0])
        image_count = sum(shape[1] for shape in shapes)
        in_order = scores[np.lexsort((scores, classes))]
        return cls(in_order, support, support.cumsum(), image_count, any(nan_marks))

    def span(self, number: int) -> slice:
        return slice(self.ends[number] - self.support[number], self.ends[number])

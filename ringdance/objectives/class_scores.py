"""Each class's scores, for tools that have all of a model's answers in one process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ringdance.objectives.ranking import ScoreTable
from ringdance.objectives.tallies import Counts, Tallies, Values, tally_answers, tally_sets
from ringdance.objectives.thresholds import present_classes
from ringdance.parallel import SoloGroup

MOST_RANKED_VALUES = 2**26
"""AUC and average precision keep 8 bytes for each image and class. This is the default limit."""


@dataclass(frozen=True)
class ClassScores:
    """One entry for each class: its number of images (`support`), and its scores in percent.

    `auc` and `average_precision` are NaN where they are undefined or were not computed.
    """

    support: Counts
    precision: Values
    recall: Values
    f1: Values
    auc: Values
    average_precision: Values


class ClassScorer:
    """Takes a model's logits batch by batch, and scores each class as validation does.

    `thresholds` are a multi-label model's. Without `with_ranking`, AUC and average precision are
    left out, and the memory does not grow with the number of images.
    """

    def __init__(
        self, class_count: int, thresholds: Sequence[float] | None = None, with_ranking: bool = True
    ) -> None:
        self._thresholds = thresholds
        self._counts = np.zeros((3, class_count), np.int64)
        self._table = ScoreTable() if with_ranking else None

    def add(self, logits: Tensor, targets: Tensor) -> None:
        """Count a batch's `logits` (N x C) and its `targets`: labels (N), or 0 and 1 (N x C)."""
        if targets.ndim == 1:
            answers = logits.argmax(1).cpu().numpy()
            self._counts += tally_answers(targets.cpu().numpy(), answers, logits.shape[1])
        else:
            present = present_classes(logits, self._thresholds).cpu().numpy()
            self._counts += tally_sets(targets.bool().cpu().numpy(), present)
        if self._table:
            self._table.add(logits, targets)

    def scores(self) -> ClassScores:
        """Return the scores over all batches so far."""
        tallies = Tallies(*self._counts)
        auc = average_precision = np.full(len(tallies.support), np.nan)
        if self._table and self._table.pieces:
            ranking = self._table.ranking(SoloGroup())
            auc, average_precision = ranking.auc, ranking.average_precision
        return ClassScores(
            tallies.support, tallies.precision, tallies.recall, tallies.f1, auc, average_precision
        )


def score_classes(
    batches: Iterable[tuple[Tensor, Tensor]],
    class_count: int,
    thresholds: Sequence[float] | None = None,
) -> ClassScores:
    """Score each class on `batches` of logits and targets, as `ClassScorer.add` takes them."""
    scorer = ClassScorer(class_count, thresholds)
    for logits, targets in batches:
        scorer.add(logits, targets)
    return scorer.scores()

"""Turns one rank's answers into the scores of all ranks' images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ringdance.objectives.averages import (
    Estimate,
    ImageSums,
    multi_label_scores,
    ranking_scores,
    single_label_scores,
)
from ringdance.objectives.ranking import ScoreTable
from ringdance.objectives.tallies import Tallies, tally_answers, tally_sets
from ringdance.objectives.thresholds import choose_thresholds, present_classes
from ringdance.parallel import Group


class SingleLabelScorer:
    """Scores images that have one label each. Without `with_ranking`, AUC and mAP are left out."""

    thresholds = None

    def __init__(self, with_ranking: bool) -> None:
        self._pairs: list[Tensor] = []
        self._table = ScoreTable() if with_ranking else None

    def add(self, logits: Tensor, labels: Tensor, answers: Tensor) -> None:
        """Keep a batch's `labels` and `answers` (N). Only the ranking reads `logits` (N x C)."""
        self._pairs.append(torch.stack([labels, answers]))
        if self._table:
            self._table.add(logits, labels)

    def estimates(self, sums: ImageSums, group: Group) -> dict[str, Estimate]:
        """Return the scores, given all ranks' `sums` over at least one image. All ranks call it."""
        own = np.zeros((2, 0), np.int32)
        if self._pairs:
            own = torch.cat(self._pairs, 1).int().cpu().numpy()
        pairs = np.hstack(group.allgather_object(own))
        # Only the classes that occur are counted, which among millions are few.
        classes, renumbered = np.unique(pairs, return_inverse=True)
        labels, answers = renumbered.reshape(pairs.shape)
        scores = single_label_scores(sums, tally_answers(labels, answers, len(classes)))
        if self._table:
            scores |= ranking_scores(self._table.ranking(group), sums, multi_label=False)
        return scores


class MultiLabelScorer:
    """Scores images that have any number of labels. Without `thresholds`, it chooses the best."""

    def __init__(self, thresholds: Sequence[float] | None = None) -> None:
        self.thresholds = thresholds
        self._table = ScoreTable()

    def add(self, logits: Tensor, labels: Tensor, answers: Tensor) -> None:
        """Keep a batch's `logits` and its `labels`, which are 0 or 1 (both N x C)."""
        self._table.add(logits, labels)

    def estimates(self, sums: ImageSums, group: Group) -> dict[str, Estimate]:
        """Return the scores, given all ranks' `sums` over at least one image. All ranks call it."""
        ranking = self._table.ranking(group)
        if self.thresholds is None:
            self.thresholds = choose_thresholds(self._table, ranking, group)
        counts, exact_matches = np.zeros((3, len(ranking.support)), np.int64), 0
        for logits, targets in self._table.pieces:
            present = present_classes(torch.from_numpy(logits).t(), self.thresholds).numpy()
            counts += tally_sets(targets.T, present)
            exact_matches += int((present == targets.T).all(1).sum())
        totals = group.sum_(torch.from_numpy(np.append(counts, exact_matches))).numpy()
        scores = multi_label_scores(sums, Tallies(*totals[:-1].reshape(3, -1)), int(totals[-1]))
        return scores | ranking_scores(ranking, sums, multi_label=True)

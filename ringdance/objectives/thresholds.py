"""The probabilities from which the classes of a multi-label model count as present."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ringdance.objectives.ranking import Ranking, ScoreTable
from ringdance.parallel import Group

DEFAULT_THRESHOLD = 0.5


def present_classes(logits: Tensor, thresholds: Sequence[float] | None = None) -> Tensor:
    """Return which classes each image has (N x C, bool), by its `logits` (N x C)."""
    # In float32, the sigmoid of any logit above 17 is 1.
    probabilities = logits.double().sigmoid()
    if thresholds is None:
        return probabilities >= DEFAULT_THRESHOLD
    return probabilities >= probabilities.new_tensor(thresholds)


def choose_thresholds(table: ScoreTable, ranking: Ranking, group: Group) -> list[float]:
    """Return the threshold that gives each class its best F1 on `table`. All ranks call it.

    Its logit lies halfway between the lowest one that is accepted and the highest that is not, so
    that rounding on another device changes no answer. A class without positives gets 0.5.
    """
    accepted = ranking.best_cut
    has_cut = np.isfinite(accepted)
    own = np.full_like(accepted, -np.inf)
    for number, negatives in table.negatives(np.flatnonzero(has_cut)):
        # The next image below the cut is a negative, or a lower cut would have been better.
        own[number] = negatives[negatives < accepted[number]].max(initial=-np.inf)
    rejected = np.max(group.allgather_object(own), axis=0)
    rejected = np.where(np.isfinite(rejected), rejected, accepted - 2)  # All are accepted.
    thresholds = torch.from_numpy((accepted + rejected) / 2).sigmoid().numpy()
    return np.where(has_cut, thresholds, DEFAULT_THRESHOLD).tolist()

"""Likely wrong labels: those that a classifier doubts which has not seen their images."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.features.regression import Examples, LogisticRegression
from ringdance.features.selection import choose_classifier
from ringdance.objectives.temperature import best_temperature

FOLDS = 5


class Doubts(NamedTuple):
    """The `images` whose labels are doubted, the likeliest first, with `scores` from 0.5 to 1.

    `suggested` has the classifier's answer for every image, in the form of the targets.
    """

    images: NDArray[np.int64]
    scores: NDArray[np.float64]
    suggested: Tensor


def held_out_logits(features: Tensor, targets: Tensor, class_count: int, seed: int) -> Tensor:
    """Cross-validate: give each image the logits (N x C) of a classifier from the other folds."""
    examples = Examples.of(features, targets, balanced=False)
    folds = _folds(targets, seed).to(features.device)
    choice = choose_classifier(
        examples.rows(folds > 0), examples.rows(folds == 0), class_count, True
    )
    logits = features.new_empty(len(features), class_count)
    for fold in range(FOLDS):
        regression = LogisticRegression(examples.rows(folds != fold), class_count)
        logits[folds == fold] = regression.fit(choice.penalty).logits(features[folds == fold])
    return logits / best_temperature(logits, examples.targets)[0]


def _folds(targets: Tensor, seed: int) -> Tensor:
    """Each class is dealt out over the folds, so that even a small one is always trained on."""
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    if targets.ndim == 1:
        order = order[targets.cpu()[order].argsort(stable=True)]
    return order.argsort() % FOLDS


def doubted_labels(logits: Tensor, targets: Tensor) -> Doubts:
    """Find the images with another answer than their label.

    A score is the probability of that answer, if the choice is between it and the label.
    """
    if targets.ndim == 1:
        suggested = logits.argmax(1)
        margins = logits.amax(1) - logits.gather(1, targets[:, None])[:, 0]
        margins[torch.bincount(targets)[targets] == 1] = 0  # No other image teaches that class.
    else:
        suggested = logits > 0
        margins = torch.where(targets == 1, -logits, logits).amax(1)
    margins, images = margins.double().cpu().sort(descending=True, stable=True)
    is_doubted = margins > 0
    return Doubts(
        images[is_doubted].numpy(), margins[is_doubted].sigmoid().numpy(), suggested.cpu()
    )

"""Likely wrong labels: those that a classifier doubts which has not seen their images."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.features.regression import Examples, LogisticRegression, losses
from ringdance.features.selection import choose_classifier
from ringdance.objectives.temperature import best_temperature

FOLDS = 5
_ROUNDS = 3
_DISTRUSTED_MARGIN = 3.0  # Another answer is 20 times as likely as the label.


class Doubts(NamedTuple):
    """The `images` whose labels are doubted, the likeliest first, with `scores` from 0.5 to 1.

    `suggested` has the classifier's answer for every image, in the form of the targets.
    """

    images: NDArray[np.int64]
    scores: NDArray[np.float64]
    suggested: Tensor


def held_out_logits(features: Tensor, targets: Tensor, class_count: int, seed: int) -> Tensor:
    """Cross-validate: give each image the logits (N x C) of classifiers that have not seen it.

    The later rounds draw other folds, and do not train on the labels that the first found unlikely.
    """
    examples = Examples.of(features, targets, balanced=False)
    folds = _folds(targets, seed)
    train, val = examples.rows(folds > 0), examples.rows(folds == 0)
    penalty = choose_classifier(train, val, class_count, has_bias=True).penalty

    def cross_validated(folds: Tensor, is_trusted: Tensor, penalty: float) -> Tensor:
        logits = features.new_empty(len(features), class_count)
        for fold in range(FOLDS):
            regression = LogisticRegression(
                examples.rows(is_trusted & (folds != fold)), class_count
            )
            logits[folds == fold] = regression.fit(penalty).logits(features[folds == fold])
        return logits / best_temperature(logits, examples.targets)[0]

    rounds = [cross_validated(folds, folds >= 0, penalty)]
    is_trusted = _margins(rounds[0], examples.targets) < _DISTRUSTED_MARGIN
    for number in range(1, _ROUNDS):
        # Cleaner labels bear a smaller penalty.
        rounds.append(cross_validated(_folds(targets, seed + number), is_trusted, penalty / 2))
    return torch.stack(rounds).mean(0)


def _folds(targets: Tensor, seed: int) -> Tensor:
    """Each class is dealt out over the folds, so that even a small one is always trained on."""
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    if targets.ndim == 1:
        order = order[targets.cpu()[order].argsort(stable=True)]
    return (order.argsort() % FOLDS).to(targets.device)


def _margins(logits: Tensor, targets: Tensor) -> Tensor:
    """By how much each image's answer leads its label. It is positive only if they differ."""
    if targets.ndim == 1:
        return logits.amax(1) - logits.gather(1, targets[:, None])[:, 0]
    return torch.where(targets == 1, -logits, logits).amax(1)


def doubted_labels(logits: Tensor, targets: Tensor) -> Doubts:
    """Find the images with another answer than their label.

    A score is one minus the label's probability. Of several labels, the least likely one counts.
    """
    logits, targets = logits.double().cpu(), targets.cpu()
    is_doubted = _margins(logits, targets) > 0
    suggested = logits > 0
    if targets.ndim == 1:
        suggested = logits.argmax(1)
        is_doubted &= torch.bincount(targets)[targets] > 1  # No other image would teach the class.
    worst = losses(logits, targets if targets.ndim == 1 else targets.double())
    worst, images = worst.reshape(len(logits), -1).amax(1).sort(descending=True, stable=True)
    scores = 1 - (-worst).exp()
    return Doubts(images[is_doubted[images]].numpy(), scores[is_doubted[images]].numpy(), suggested)

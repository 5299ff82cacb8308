"""The loss of multi-label runs, in which each class is a yes or no of its own."""

import torch.nn.functional as F
from torch import Tensor


def binary_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Return each sample's mean over the classes, from its `logits` and `targets` (N x C).

    `class_weights` (2 x C) has each class's weight where it is absent, and where it is present.
    """
    targets = targets.to(logits.dtype)
    weight = None
    if class_weights is not None:
        absent, present = class_weights.to(logits.dtype)
        weight = absent.lerp(present, targets)
    if label_smoothing:
        targets = targets * (1 - label_smoothing) + label_smoothing / 2
    return F.binary_cross_entropy_with_logits(logits, targets, weight, reduction="none").mean(1)

"""Cross-entropy in which every class counts the same, however many images it has."""

import torch.nn.functional as F
from torch import Tensor


def class_weighted(
    logits: Tensor, targets: Tensor, class_counts: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    """Return each sample's cross-entropy, weighted by the inverse of its class's frequency.

    The weights average to one over the training set, so the usual learning rates still apply.
    """
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    counts = class_counts.to(losses.dtype)
    mean_count = counts.sum() / (counts > 0).sum()
    return losses * mean_count / counts[targets]

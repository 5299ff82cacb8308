"""The default loss."""

import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the loss of each sample (N), from its `logits` (N x C) and its class (N)."""
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)

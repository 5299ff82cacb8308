"""Binary cross-entropy for images of one class, as timm's and Mosaic's ImageNet recipes use it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def one_vs_rest(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each sample's sum over the classes, from its `logits` (N x C) and its class (N)."""
    classes = logits.shape[1]
    rest = label_smoothing / classes
    wanted = torch.full_like(logits, rest).scatter_(1, targets[:, None], 1 - label_smoothing + rest)
    # A new classifier then gives each class about 1 / C, and not a half, which would make the
    # first gradients huge. A shift of all logits changes neither the answers nor the softmax.
    shifted = logits - math.log(classes)
    return F.binary_cross_entropy_with_logits(shifted, wanted, reduction="none").sum(1)

"""Test-time augmentation: the views of a validation image, and their shares of the logits."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor


def views(inputs: Tensor, tta: str) -> Iterator[tuple[Tensor, float]]:
    """Of `inputs` (N x 3 x H x W), themselves first. `tta` is none, flip or flip-shift."""
    placed = [(inputs, 0.5 if tta == "flip-shift" else 1.0)]
    if tta == "flip-shift":
        padded = F.pad(inputs, (1, 1, 1, 1), mode="reflect")
        placed += [(padded[..., :-2, :-2], 0.25), (padded[..., 2:, 2:], 0.25)]
    for view, share in placed:
        if tta == "none":
            yield view, share
        else:
            yield view, share / 2
            yield view.flip(-1), share / 2


def least_sure(logits: Tensor, fraction: float, multi_label: bool = False) -> Tensor:
    """Return the numbers of that `fraction` of the rows whose answer is nearest to another."""
    if multi_label:
        leads = logits.abs().amin(1)
    else:
        first, second = logits.topk(2).values.T
        leads = first - second
    return leads.argsort(stable=True)[: math.ceil(fraction * len(logits))]

"""Accuracy in which every class counts the same, however many images it has."""

import torch
from torch import Tensor


class BalancedAccuracy:
    """The mean recall of the classes that have validation images, in percent."""

    def sums(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Count the right answers and the images of each class in one batch (2 x C)."""
        is_right = logits.argmax(1) == targets
        tallies = torch.stack([is_right, torch.ones_like(is_right)]).long()
        return tallies.new_zeros(2, logits.shape[1]).index_add_(1, targets, tallies)

    def compute(self, total: Tensor) -> float:
        """Return the score from the sums of all batches."""
        right, images = total
        return 100 * (right[images > 0] / images[images > 0]).mean().item()

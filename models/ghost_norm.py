"""Ghost BatchNorm: statistics over small groups of a batch, whose noise regularises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def ghost_groups(images: int, ghost_size: int) -> list[int]:
    """Their sizes. If `ghost_size` does not divide the batch, they differ by one at most."""
    count = max(1, round(images / ghost_size)) if ghost_size else 1
    return [images // count + (group < images % count) for group in range(count)]


class GhostBatchNorm2d(nn.BatchNorm2d):
    """Normalises each `ghost_size` consecutive images by themselves; 0 is the whole batch.

    The running statistics follow the mean over the groups, so the state is BatchNorm2d's.
    """

    ghost_size = 0

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or len(groups := ghost_groups(len(inputs), self.ghost_size)) == 1:
            return super().forward(inputs)
        running = [self.running_mean, self.running_var]
        means, variances = ([None if of is None else of.clone() for _ in groups] for of in running)
        momentum = self.momentum or 0.0
        parts = [
            F.batch_norm(part, mean, variance, self.weight, self.bias, True, momentum, self.eps)
            for part, mean, variance in zip(inputs.split(groups), means, variances, strict=True)
        ]
        for pooled, of_groups in zip(running, (means, variances), strict=True):
            if pooled is not None:
                pooled.copy_(torch.stack(of_groups).mean(0))  # type: ignore[arg-type]
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        return torch.cat(parts)


def use_ghost_norms(model: nn.Module, ghost_size: int) -> int:
    """Changes each BatchNorm2d of `model` in place. Returns how many there are."""
    plain = [layer for layer in model.modules() if type(layer) is nn.BatchNorm2d]
    for layer in plain:
        layer.__class__ = GhostBatchNorm2d
        vars(layer)["ghost_size"] = ghost_size
    return len(plain)

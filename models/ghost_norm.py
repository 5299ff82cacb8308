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
        sizes = sorted(set(groups), reverse=True)
        parts = inputs.split([size * groups.count(size) for size in sizes])
        results = [
            self._side_by_side(p, groups.count(s)) for p, s in zip(parts, sizes, strict=True)
        ]
        outputs, means, variances = (
            torch.cat(of_parts) if len(parts) > 1 else of_parts[0]
            for of_parts in zip(*results, strict=True)
        )
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None and self.momentum is not None
        self.running_mean.lerp_(means.mean(0), self.momentum)
        self.running_var.lerp_(variances.mean(0), self.momentum)
        self.num_batches_tracked.add_(1)
        return outputs

    def _side_by_side(self, inputs: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
        """Equal groups as further channels of one batch. Also gives their means and variances."""
        images, channels, height, width = inputs.shape
        rows = inputs.permute(0, 2, 3, 1).reshape(groups, -1, channels).transpose(0, 1).flatten(1)
        means, variances = (self.weight.new_zeros(groups * channels) for _ in range(2))
        scale, shift = self.weight.repeat(groups), self.bias.repeat(groups)
        rows = F.batch_norm(rows, means, variances, scale, shift, True, 1.0, self.eps)
        pixels = rows.view(-1, groups, channels).transpose(0, 1).reshape(images, height, width, -1)
        return pixels.permute(0, 3, 1, 2), means.view(groups, -1), variances.view(groups, -1)


def is_usual_norm(layer: nn.Module) -> bool:
    """A BatchNorm2d with a scale, a shift, and running statistics that follow by momentum."""
    if not isinstance(layer, nn.BatchNorm2d):
        return False
    parts = (layer.weight, layer.bias, layer.running_mean, layer.momentum)
    is_plain = type(layer) in (nn.BatchNorm2d, GhostBatchNorm2d)
    return is_plain and all(part is not None for part in parts)


def use_ghost_norms(model: nn.Module, ghost_size: int) -> int:
    """Changes each BatchNorm2d of `model` in place. Returns how many there are."""
    plain = [layer for layer in model.modules() if is_usual_norm(layer)]
    for layer in plain:
        layer.__class__ = GhostBatchNorm2d
        vars(layer)["ghost_size"] = ghost_size
    return len(plain)

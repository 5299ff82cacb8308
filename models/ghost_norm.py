"""Ghost BatchNorm: statistics over small groups of a batch, whose noise regularises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .errors import ModelError
from .timm_models import is_norm_with_activation


def ghost_groups(images: int, ghost_size: int) -> list[int]:
    """Return the sizes of a batch's groups, which differ by one at most."""
    count = max(1, round(images / ghost_size)) if ghost_size else 1
    return [images // count + (group < images % count) for group in range(count)]


class GhostBatchNorm2d(nn.BatchNorm2d):
    """Normalises each `ghost_size` consecutive images by themselves; 0 is the whole batch.

    The running statistics follow the mean over the groups, so the state is BatchNorm2d's.
    """

    ghost_size = 0

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        groups = ghost_groups(len(inputs), self.ghost_size)
        if len(groups) == 1:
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
        if inputs.is_contiguous() and not inputs.is_contiguous(memory_format=torch.channels_last):
            return outputs.contiguous()  # As BatchNorm2d would, since a `view` may follow.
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


class GhostBatchNormAct2d(GhostBatchNorm2d):
    """In place of timm's BatchNormAct2d, whose dropout and activation follow the norm."""

    drop: nn.Module
    act: nn.Module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(inputs)))


def _has_usual_state(norm: _BatchNorm) -> bool:
    parts = (norm.weight, norm.bias, norm.running_mean, norm.momentum)
    return norm.track_running_stats and all(part is not None for part in parts)


def is_usual_norm(layer: nn.Module) -> bool:
    """A BatchNorm2d with a scale, a shift, and running statistics that follow by momentum."""
    if not isinstance(layer, nn.BatchNorm2d) or "forward" in vars(layer):
        return False
    return type(layer) in (nn.BatchNorm2d, GhostBatchNorm2d) and _has_usual_state(layer)


def _ghost_class(norm: _BatchNorm, name: str) -> type[GhostBatchNorm2d]:
    """The class that computes `norm` in groups. `name` is for the error."""
    forward = getattr(norm.forward, "__func__", None)
    if not isinstance(norm, nn.BatchNorm2d):
        obstacle = "whose rows need not be images"
    elif not _has_usual_state(norm):
        obstacle = "without a weight, a bias, running statistics or a momentum"
    elif forward is _BatchNorm.forward:
        return GhostBatchNorm2d
    elif is_norm_with_activation(norm):
        return GhostBatchNormAct2d
    elif isinstance(norm, GhostBatchNorm2d):
        return type(norm)
    else:
        obstacle = "with a forward method of its own"
    raise ModelError(
        f"Ghost BatchNorm cannot replace {name or 'the layer'}, a {type(norm).__name__} "
        f"{obstacle}.\nGive --ghost-batch-size 0, or choose another network."
    )


def use_ghost_norms(model: nn.Module, ghost_size: int) -> int:
    """Changes each BatchNorm of `model` in place. Returns how many there are.

    If one cannot be converted, it raises ModelError and leaves `model` as it was.
    """
    norms = [
        (layer, _ghost_class(layer, name))
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm)
    ]
    for norm, ghost_class in norms:
        norm.__class__ = ghost_class
        vars(norm)["ghost_size"] = ghost_size
    return len(norms)

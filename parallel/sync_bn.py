"""BatchNorm over the samples of all ranks, on any device and with uneven batches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from parallel.group import Group


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(1, -1, *[1] * (like.ndim - 2))


def _channel_sums(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.ndim)]).double()


def _global_statistics(inputs: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Mean (C), biased variance (C) and count (1) of `inputs` (N x C x ...) on all ranks."""
    count = inputs.numel() // inputs.shape[1]
    sums = _channel_sums(inputs)
    # Squares around the local mean keep their digits; double precision then moves the centre.
    centre = (sums / max(count, 1)).to(inputs.dtype).double()
    squares = _channel_sums((inputs - _per_channel(centre, inputs)).square_())
    squares += centre * (2 * sums - count * centre)
    totals = group.sum_(torch.cat([sums, squares, sums.new_full([1], count)]))
    sums, squares, total_count = totals.split(len(sums))
    mean = sums / total_count
    return mean, (squares / total_count - mean.square()).clamp_min_(0), total_count


class _Normalise(torch.autograd.Function):
    """(inputs - mean) * inverse_std, where both statistics depend on every rank's inputs."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, mean: Tensor, inverse_std: Tensor, count: Tensor, group: Group
    ) -> Tensor:
        outputs = (inputs - _per_channel(mean, inputs)).mul_(_per_channel(inverse_std, inputs))
        ctx.save_for_backward(outputs, inverse_std, count)
        ctx.group = group
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        outputs, inverse_std, count = ctx.saved_tensors
        sums = torch.cat([_channel_sums(grad), _channel_sums(grad * outputs)])
        mean_grad, mean_product = (ctx.group.sum_(sums) / count).chunk(2)
        grad = grad - _per_channel(mean_grad, grad)
        grad.addcmul_(outputs, _per_channel(mean_product, grad), value=-1)
        return grad.mul_(_per_channel(inverse_std, grad)), None, None, None, None


class SyncBatchNorm(_BatchNorm):
    """Takes over the parameters and statistics of `norm`, so state dicts stay as they were.

    In training, all ranks of `group` must run each forward and backward pass; a rank's batch may
    be empty. Evaluation needs no other rank.
    """

    def __init__(self, norm: _BatchNorm, group: Group) -> None:
        super().__init__(
            norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.training = norm.training
        self.group = group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected samples and channels, but the input has {input.ndim} axes")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.group.size == 1:
            return super().forward(input)
        precise = input.to(torch.promote_types(input.dtype, torch.float32))
        with torch.no_grad():
            mean, variance, count = _global_statistics(precise, self.group)
            self._track(mean, variance * count / (count - 1).clamp_min(1))
        outputs = _Normalise.apply(precise, mean, (variance + self.eps).rsqrt(), count, self.group)
        if not self.affine:
            return outputs.to(input.dtype, copy=True)  # An in-place ReLU may follow.
        scale, shift = _per_channel(self.weight, outputs), _per_channel(self.bias, outputs)
        return (outputs * scale).add_(shift).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)


def convert_sync_batch_norm(module: nn.Module, group: Group) -> nn.Module:
    """Replace every BatchNorm in `module` by a `SyncBatchNorm`, and return the result."""
    if isinstance(module, _BatchNorm):
        return SyncBatchNorm(module, group)
    for name, child in module.named_children():
        setattr(module, name, convert_sync_batch_norm(child, group))
    return module

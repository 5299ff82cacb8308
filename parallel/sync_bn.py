"""BatchNorm over the samples of all ranks, on any device and with uneven batches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from .group import Group
from .sync_bn_gpu import normalise_on_gpu, per_channel

_GPU_TYPES = ("cuda",)
# By name, since timm is optional. After the norm, these apply the layers `drop` and `act`.
_FORWARDS_WITH_ACTIVATION = (
    "timm.layers.norm_act.BatchNormAct2d.forward",
    "timm.layers.norm_act.SyncBatchNormAct.forward",
)


def _channel_sums(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.ndim)]).double()


def _global_statistics(inputs: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Mean (C), biased variance (C) and count (1) of `inputs` (N x C x ...) on all ranks."""
    count = inputs.numel() // inputs.shape[1]
    sums = _channel_sums(inputs)
    # Squares around the local mean keep their digits; double precision then moves the centre.
    centre = (sums / max(count, 1)).to(inputs.dtype).double()
    squares = _channel_sums((inputs - per_channel(centre, inputs)).square_())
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
        outputs = (inputs - per_channel(mean, inputs)).mul_(per_channel(inverse_std, inputs))
        ctx.save_for_backward(outputs, inverse_std, count)
        ctx.group = group
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        outputs, inverse_std, count = ctx.saved_tensors
        sums = torch.cat([_channel_sums(grad), _channel_sums(grad * outputs)])
        mean_grad, mean_product = (ctx.group.sum_(sums) / count).chunk(2)
        grad = grad - per_channel(mean_grad, grad)
        grad.addcmul_(outputs, per_channel(mean_product, grad), value=-1)
        return grad.mul_(per_channel(inverse_std, grad)), None, None, None, None


class SyncBatchNorm(_BatchNorm):
    """Takes over the parameters and statistics of `norm`, so state dicts stay as they were.

    It keeps the dropout and the activation of timm's BatchNormAct2d. Any other norm with a
    `forward` of its own raises ValueError.

    In training, all ranks of `group` must run each forward and backward pass; a rank's batch may
    be empty. Evaluation needs no other rank.
    """

    group: Group
    _layers_after: tuple[str, ...]

    def __init__(self, norm: _BatchNorm, group: Group) -> None:
        layers_after = _layers_after(norm, "The layer")
        nn.Module.__init__(self)
        for name, value in vars(norm).items():
            # The tables of parameters, buffers and hooks are copied, and their entries shared.
            vars(self)[name] = value.copy() if isinstance(value, dict | set) else value
        self.group, self._layers_after = group, layers_after

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected samples and channels, but the input has {input.ndim} axes")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.group.size == 1:
            outputs = super().forward(input)
        elif input.device.type in _GPU_TYPES:
            outputs, *statistics = normalise_on_gpu(
                input, self.weight, self.bias, self.eps, self.group
            )
            self._track(*statistics)
        else:
            outputs = self._normalise_on_cpu(input)
        for name in self._layers_after:
            outputs = getattr(self, name)(outputs)
        return outputs

    def _normalise_on_cpu(self, inputs: Tensor) -> Tensor:
        precise = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        with torch.no_grad():
            mean, variance, count = _global_statistics(precise, self.group)
            self._track(mean, variance, count)
        outputs = _Normalise.apply(precise, mean, (variance + self.eps).rsqrt(), count, self.group)
        if not self.affine:
            return outputs.to(inputs.dtype, copy=True)  # An in-place ReLU may follow.
        outputs = outputs * per_channel(self.weight, outputs)
        if self.bias is not None:
            outputs.add_(per_channel(self.bias, outputs))
        return outputs.to(inputs.dtype)

    def _track(self, mean: Tensor, biased_variance: Tensor, count: Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        dtype = self.running_mean.dtype
        weight: Any = self.momentum
        if weight is None:
            # It stays a tensor, since reading the count would wait for the GPU.
            weight = self.num_batches_tracked.double().reciprocal().to(dtype)
        variance = biased_variance * count / (count - 1).clamp_min(1)
        self.running_mean.lerp_(mean.to(dtype), weight)
        self.running_var.lerp_(variance.to(dtype), weight)


def _layers_after(norm: _BatchNorm, name: str) -> tuple[str, ...]:
    """The names of the layers that `norm` applies after normalising. `name` is for the error."""
    if isinstance(norm, LazyModuleMixin):
        raise ValueError(f"{name} is a {type(norm).__name__}, which has not seen an input yet")
    forward = getattr(norm.forward, "__func__", None)
    if forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return ()
    if forward is SyncBatchNorm.forward:
        return vars(norm)["_layers_after"]
    if forward and f"{forward.__module__}.{forward.__qualname__}" in _FORWARDS_WITH_ACTIVATION:
        return tuple(child for child in ("drop", "act") if hasattr(norm, child))
    raise ValueError(
        f"{name} is a {type(norm).__name__} with a forward method of its own, which would be lost"
    )


def convert_sync_batch_norm(module: nn.Module, group: Group) -> nn.Module:
    """Turn every BatchNorm in `module` into a `SyncBatchNorm`, and return the result.

    If one cannot be converted, it raises ValueError and leaves `module` as it was.
    """
    if isinstance(module, _BatchNorm):
        return SyncBatchNorm(module, group)
    norms = [
        (layer, _layers_after(layer, name))
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm)
    ]
    # In place, so that a norm keeps its hooks, and changes in every place that refers to it.
    for norm, layers_after in norms:
        norm.__class__ = SyncBatchNorm
        vars(norm).update(group=group, _layers_after=layers_after)
    return module

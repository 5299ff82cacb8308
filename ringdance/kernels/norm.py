"""BatchNorm, a residual sum and an activation in two passes over memory in each direction."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ringdance.kernels.library import Values, address, channels_last, fields, load

_ACTIVATIONS = (nn.Identity, nn.ReLU, nn.GELU, nn.CELU)  # In the order of norm.cpp.


def can_fuse(layer: nn.Module) -> bool:
    is_exact = getattr(layer, "approximate", "none") == "none" and getattr(layer, "alpha", 1) > 0
    return type(layer) in _ACTIVATIONS and is_exact


class _Job(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_long, "channels groups activation threads"),
        *fields(ctypes.c_double, "eps alpha"),
        ("first_rows", ctypes.c_void_p),
        *fields(Values, "input residual output input_grad residual_grad"),
        *fields(ctypes.c_void_p, "scale shift statistics sums"),
    )


def _call(
    function: str,
    groups: Sequence[int],
    activation: nn.Module,
    eps: float,
    inputs: Tensor,
    *tensors: Tensor | None,
) -> None:
    """`tensors` are the job's, from `residual` on."""
    _, channels, height, width = inputs.shape
    first_rows = torch.tensor([0, *itertools.accumulate(groups)]) * (height * width)
    kind, alpha = _ACTIVATIONS.index(type(activation)), getattr(activation, "alpha", 1.0)
    sizes = (channels, len(groups), kind, torch.get_num_threads(), eps, alpha)
    activations = map(Values.of, (inputs, *tensors[:4]))
    job = _Job(*sizes, address(first_rows), *activations, *map(address, tensors[4:]))
    getattr(load("norm"), function)(ctypes.byref(job))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        residual: Tensor | None,
        scale: Tensor,
        shift: Tensor,
        plan: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:
        inputs = channels_last(inputs)
        residual = None if residual is None else channels_last(residual)
        outputs, statistics = torch.empty_like(inputs), scale.new_empty(2, len(plan[0]), len(scale))
        _call("forward", *plan, inputs, residual, outputs, None, None, scale, shift, statistics)
        context.save_for_backward(inputs, residual, scale, shift, statistics)
        context.mark_non_differentiable(statistics)
        context.plan = plan
        return outputs, statistics

    @staticmethod
    @once_differentiable
    def backward(context: Any, grads: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, residual, scale, shift, statistics = context.saved_tensors
        input_grads, sums = torch.empty_like(inputs), torch.empty_like(statistics)
        residual_grads = None if residual is None else torch.empty_like(residual)
        activations = (inputs, residual, channels_last(grads), input_grads, residual_grads)
        _call("backward", *context.plan, *activations, scale, shift, statistics, sums)
        return input_grads, residual_grads, sums[1].sum(0), sums[0].sum(0), None


def normalise(
    inputs: Tensor,
    norm: nn.BatchNorm2d,
    groups: Sequence[int],
    activation: nn.Module,
    residual: Tensor | None = None,
) -> Tensor:
    """As `norm` in training on each group of so many images, plus `residual`, and activated."""
    assert residual is None or residual.shape == inputs.shape
    assert sum(groups) == len(inputs) and inputs.shape[1] == norm.num_features
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    plan = (groups, activation, norm.eps)
    outputs, (means, variances) = _Norm.apply(inputs, residual, norm.weight, norm.bias, plan)
    counts = torch.tensor(groups)[:, None] * inputs[0, 0].numel()
    norm.running_mean.lerp_(means.mean(0), norm.momentum)
    norm.running_var.lerp_((variances * (counts / (counts - 1))).mean(0), norm.momentum)
    norm.num_batches_tracked.add_(1)
    return outputs

"""1 x 1 convolution as products of matrices, in float32 or bfloat16."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringdance.kernels.library import (
    Values,
    address,
    channels_last,
    empty_images,
    fields,
    load,
    wanted_gradients,
)
from ringdance.kernels.scratch import call_with_scratch

WIDTH_STEP = 32
"""The numbers of channels and of filters are multiples of it."""


class _Job(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_long, "pixels channels filters threads"),
        *fields(Values, "input output input_grad"),
        *fields(ctypes.c_void_p, "weight weight_grad scratch"),
    )


def _call(
    function: str,
    inputs: Tensor,
    outputs: Tensor,
    weight: Tensor,
    input_grads: Tensor | None = None,
    weight_grads: Tensor | None = None,
) -> None:
    library = load("pointwise")
    assert library is not None
    filters, channels = weight.shape[:2]
    sizes = (inputs.numel() // channels, channels, filters, torch.get_num_threads())
    activations = map(Values.of, (inputs, outputs, input_grads))
    job = _Job(*sizes, *activations, address(weight), address(weight_grads))
    call_with_scratch(library, function, job)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        inputs, weight = channels_last(inputs), channels_last(weight)
        outputs = empty_images((len(inputs), len(weight), *inputs.shape[2:]), inputs.dtype)
        _call("forward", inputs, outputs, weight)
        context.save_for_backward(inputs, weight)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        results = wanted_gradients(context, inputs, weight)
        _call("backward", inputs, channels_last(grads), weight, *results)
        return tuple(results)


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """As `conv2d` with filters of 1 x 1, which are float32. The result has the type of `inputs`."""
    assert weight.shape[1:] == (inputs.shape[1], 1, 1)
    assert not (weight.shape[0] % WIDTH_STEP or weight.shape[1] % WIDTH_STEP)
    return _Pointwise.apply(inputs, weight)

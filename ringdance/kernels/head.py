"""A sharded classifier's products by head.cpp, wherever that can take them."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ringdance.kernels import library
from ringdance.parallel import Factors, HeadProducts

_FEATURES_STEP = 32  # Two of the widest vectors.
# With more samples, a BLAS uses each weight often enough to pay for its copy.
_MOST_SAMPLES = 256


class _Sgd(ctypes.Structure):
    _fields_ = (
        *library.fields(ctypes.c_float, "lr weight_decay momentum"),
        ("nesterov", ctypes.c_int),
    )


class KernelProducts(HeadProducts):
    """Computes float32 on a CPU with ringdance's kernels, and leaves all else to torch."""

    def logits(self, weight: Tensor, inputs: Tensor, out: Tensor, squares: Tensor | None) -> None:
        samples = inputs.shape[1]
        kernel = _kernel(weight, samples, inputs, out, squares)
        if kernel is None:
            return super().logits(weight, inputs, out, squares)
        _call(kernel.head_logits, (weight, inputs, out, squares), weight, samples)

    def of_inputs(self, gradient: Tensor, weight: Tensor) -> Tensor:
        samples = gradient.shape[1]
        kernel = _kernel(weight, samples, gradient)
        if kernel is None:
            return super().of_inputs(gradient, weight)
        out = weight.new_empty(samples, weight.shape[1])
        _call(kernel.head_of_inputs, (gradient, weight, out), weight, samples)
        return out

    def sgd_step(
        self, weight: Tensor, buffer: Tensor | None, gradient: Factors, group: Mapping[str, Any]
    ) -> None:
        samples = 0 if gradient.right is None else len(gradient.right)
        kernel = _kernel(weight, samples, buffer, *gradient)
        if kernel is None:
            return super().sgd_step(weight, buffer, gradient, group)
        sgd = _Sgd(float(group["lr"]), group["weight_decay"], group["momentum"], group["nesterov"])
        _call(kernel.head_sgd_step, (weight, buffer, *gradient), weight, samples, ctypes.byref(sgd))


def _kernel(weight: Tensor, samples: int, *others: Tensor | None) -> ctypes.CDLL | None:
    """The library, if it can take these tensors."""
    tensors = [tensor for tensor in (weight, *others) if tensor is not None]
    are_plain = all(t.is_cpu and t.dtype == torch.float32 and t.is_contiguous() for t in tensors)
    if not (are_plain and 0 < samples <= _MOST_SAMPLES) or weight.shape[1] % _FEATURES_STEP:
        return None
    return library.load("head")


def _call(
    function: Any, tensors: tuple[Tensor | None, ...], weight: Tensor, samples: int, *more: object
) -> None:
    addresses = (ctypes.c_void_p(library.address(tensor)) for tensor in tensors)
    sizes = map(ctypes.c_long, (*weight.shape, samples))
    function(*addresses, *sizes, *more, torch.get_num_threads())

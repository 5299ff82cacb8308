"""SyncBatchNorm on a GPU: two passes over the input forward, and two backward.

The passes are the CUDA kernels of torch's own SyncBatchNorm. Each is compared with plain tensor
operations before its first use, and those take over if it fails. The collectives lie between the
passes, so they are the same whichever form a rank uses.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .group import Group

# Any positive value serves, since it is subtracted again. It keeps a constant channel finite.
_STATISTICS_EPS = 1e-12
_TRIAL_SAMPLES = 4


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """`values` (C), in the type of `like` (N x C x ...) and in a shape that broadcasts to it."""
    return values.to(like.dtype).view(1, -1, *[1] * (like.ndim - 2))


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _other_axes(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


class PlainPasses:
    """The four passes in ordinary tensor operations. They also take an empty batch.

    `inputs` and `grad` are N x C x ..., `count` is one int32, and the other tensors have C values.
    """

    def statistics(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance, in float64."""
        if inputs.numel() == 0:
            zeros = inputs.new_zeros(inputs.shape[1], dtype=torch.float64)
            return zeros, zeros
        variance, mean = torch.var_mean(_precise(inputs), _other_axes(inputs), correction=0)
        return mean.double(), variance.double()

    def normalise(
        self, inputs: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        centred = _precise(inputs) - per_channel(mean, _precise(inputs))
        outputs = centred * per_channel(inverse_std * weight, centred) + per_channel(bias, centred)
        return outputs.to(inputs.dtype)

    def gradient_sums(
        self, grad: Tensor, inputs: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor
    ) -> tuple[Tensor, ...]:
        """The sums of grad and of grad * (inputs - mean), and the gradients of weight and bias."""
        grad, axes = _precise(grad), _other_axes(inputs)
        grad_sum = grad.sum(axes)
        product_sum = (grad * (inputs - per_channel(mean, grad))).sum(axes)
        return grad_sum, product_sum, product_sum * inverse_std, grad_sum

    def input_gradient(
        self,
        grad: Tensor,
        inputs: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        weight: Tensor,
        sums: Tensor,
        count: Tensor,
    ) -> Tensor:
        """`sums` (2C) are the first two `gradient_sums`, added up over the ranks."""
        grad = _precise(grad)
        mean_grad, mean_product = (sums / count).chunk(2)
        slope = per_channel(mean_product * inverse_std.square(), grad)
        grad = grad - per_channel(mean_grad, grad) - (inputs - per_channel(mean, grad)) * slope
        return (grad * per_channel(inverse_std * weight, grad)).to(inputs.dtype)


class CudaPasses(PlainPasses):
    """The same passes as one kernel each, which reads half precision directly."""

    def statistics(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, inverse_std = torch.batch_norm_stats(inputs, _STATISTICS_EPS)
        return mean.double(), inverse_std.double().pow_(-2).sub_(_STATISTICS_EPS)

    def normalise(
        self, inputs: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        # The last argument is an epsilon that the kernel does not use.
        return torch.batch_norm_elemt(inputs, weight, bias, mean, inverse_std, 0.0)

    def gradient_sums(
        self, grad: Tensor, inputs: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor
    ) -> tuple[Tensor, ...]:
        return torch.batch_norm_backward_reduce(
            grad, inputs, mean, inverse_std, weight, True, True, True
        )

    def input_gradient(
        self,
        grad: Tensor,
        inputs: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        weight: Tensor,
        sums: Tensor,
        count: Tensor,
    ) -> Tensor:
        grad_sum, product_sum = sums.chunk(2)
        return torch.batch_norm_backward_elemt(
            grad, inputs, mean, inverse_std, weight, grad_sum, product_sum, count
        )


def _memory_format(inputs: Tensor) -> torch.memory_format:
    if inputs.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return torch.contiguous_format


def _trial_results(passes: PlainPasses, like: Tensor) -> list[Tensor]:
    """What all four passes give for made-up inputs with the type, layout and channels of `like`."""
    generator, channels = torch.Generator().manual_seed(0), like.shape[1]
    batches = torch.randn(2, _TRIAL_SAMPLES, *like.shape[1:], generator=generator) + 1
    inputs, grad = (
        batch.to(like.device, like.dtype).contiguous(memory_format=_memory_format(like))
        for batch in batches
    )
    precise_type = torch.promote_types(like.dtype, torch.float32)
    drawn = torch.rand(6, channels, generator=generator).to(like.device, precise_type) + 0.5
    mean, inverse_std, weight, bias = drawn[:4]
    count = torch.full([1], 3, dtype=torch.int32, device=like.device)
    return [
        *passes.statistics(inputs),
        passes.normalise(inputs, mean, inverse_std, weight, bias),
        *passes.gradient_sums(grad, inputs, mean, inverse_std, weight),
        passes.input_gradient(grad, inputs, mean, inverse_std, weight, drawn[4:].flatten(), count),
    ]


def _kernel_fault(like: Tensor) -> str | None:
    """Why the kernels cannot be trusted with inputs such as `like`, or None if they can."""
    tolerance = max(1e-4, 4 * torch.finfo(like.dtype).eps)
    expected = _trial_results(PlainPasses(), like)
    try:
        for found, wanted in zip(_trial_results(CudaPasses(), like), expected, strict=True):
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return "a result has another shape or type than expected"
            error = (found.double() - wanted.double()).norm() / wanted.double().norm()
            if not error.item() <= tolerance:
                return f"a result differs from the plain one by {error.item():.2g} of its size"
    except (RuntimeError, TypeError, AttributeError, ValueError) as failure:
        return str(failure).strip().partition("\n")[0].partition(". ")[0]
    return None


class _Trials:
    """Remembers the kinds of input that the kernels have passed on, and whether they failed."""

    def __init__(self) -> None:
        self._passed: set[tuple[object, ...]] = set()
        self._has_failed = False

    def passes_for(self, inputs: Tensor) -> PlainPasses:
        if self._has_failed or inputs.numel() == 0:
            return PlainPasses()
        kind = (inputs.dtype, inputs.shape[1:], _memory_format(inputs))
        if kind not in self._passed:
            fault = _kernel_fault(inputs)
            if fault:
                self._has_failed = True
                warnings.warn(
                    f"SyncBatchNorm uses slower plain operations, because torch's CUDA kernels "
                    f"failed their check: {fault}. The results are not affected.",
                    stacklevel=1,
                )
                return PlainPasses()
            self._passed.add(kind)
        return CudaPasses()


_TRIALS = _Trials()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        statistics: tuple[Tensor, Tensor, Tensor],
        passes: PlainPasses,
        group: Group,
    ) -> Tensor:
        mean, inverse_std, count = statistics
        ctx.save_for_backward(inputs, mean, inverse_std, weight, count)
        ctx.passes, ctx.group = passes, group
        return passes.normalise(inputs, mean, inverse_std, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, mean, inverse_std, weight, count = ctx.saved_tensors
        grad = grad.contiguous(memory_format=_memory_format(inputs))
        given = (grad, inputs, mean, inverse_std, weight)
        grad_sum, product_sum, weight_grad, bias_grad = ctx.passes.gradient_sums(*given)
        input_grad = None
        if ctx.needs_input_grad[0]:
            sums = ctx.group.sum_(torch.cat([grad_sum, product_sum]))
            input_grad = ctx.passes.input_gradient(*given, sums, count)
        return input_grad, weight_grad, bias_grad, None, None, None


def normalise_on_gpu(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: Group
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalises `inputs` (N x C x ...) by the statistics of all ranks, which all must call it.

    Returns the outputs, and the mean (C), biased variance (C) and count (1) over all ranks.
    No value is read on the host, apart from the check of a new kind of input.
    """
    inputs = inputs.contiguous(memory_format=_memory_format(inputs))
    precise_type = torch.promote_types(inputs.dtype, torch.float32)
    with torch.no_grad():
        passes = _TRIALS.passes_for(inputs)
        mean, variance = passes.statistics(inputs)
        # In float64, the mean square keeps the variance's digits beside a large mean.
        moments = torch.cat([mean, variance.addcmul(mean, mean), mean.new_ones(1)])
        totals = group.sum_(moments.mul_(len(inputs) * math.prod(inputs.shape[2:])))
        count = totals[-1:]
        mean, mean_square = (totals[:-1] / count).chunk(2)
        variance = mean_square.addcmul(mean, mean, value=-1).clamp_min_(0)
        inverse_std = (variance + eps).rsqrt_().to(precise_type)
        mean = mean.to(precise_type)
    if weight is None:
        weight = torch.ones_like(mean)
    if bias is None:
        bias = torch.zeros_like(mean)
    weight, bias = weight.to(precise_type), bias.to(precise_type)
    outputs = _Normalise.apply(
        inputs, weight, bias, (mean, inverse_std, count.int()), passes, group
    )
    return outputs, mean, variance, count

"""Comparing a compiled training pass with the plain one, in outputs, statistics and gradients."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringdance.models import first_line, logits_of
from ringdance.parallel import ShardedLinear, ShardedLogits

Forward = Callable[[Tensor], Any]

# The compiled pass may differ by this share of a result's size, plus this multiple of the noise.
_TOLERANCE, _NOISE_FACTOR = 0.02, 4
_NORM_FACTOR = 3
_TF32_EPS = 2.0**-10
# A long sum in float32 gathers many rounding errors, which can flip a ReLU or a maximum.
_SMALLEST_EPS = 1e-5


def compiled_difference(
    model: nn.Module, plain: Forward, compiled: Forward, inputs: Tensor
) -> str | None:
    """Describe how `compiled` differs from `plain`, or return None if they agree.

    Both are forward passes of `model`. Its weights, gradients and statistics, and the random
    state, stay as they are. No gradient hook fires, so nothing is sent to other ranks.
    """
    with _without_zero_weights(model):
        expected = _trial_pass(model, plain, inputs, seed=0)
        # The compiler rounds otherwise and draws other dropout masks, and a deep network magnifies
        # both. A second plain pass with the same two changes shows how much that amounts to.
        noisy = _trial_pass(model, plain, _rounded_otherwise(inputs), seed=1)
        noise = {kind: _distance(noisy.pop(kind), wanted) for kind, wanted in expected.items()}
        try:
            found = _trial_pass(model, compiled, inputs, seed=2)
        except Exception as error:  # Each stage of the compiler has errors of its own.
            return f"it fails with {type(error).__name__}: {first_line(error)}"
    for kind, wanted in expected.items():
        if [tensor.shape for tensor in found[kind]] != [tensor.shape for tensor in wanted]:
            return f"its {kind} have other shapes"
        size, error_size = _norm(wanted), _distance(found[kind], wanted)
        limit = _TOLERANCE * size + _NOISE_FACTOR * noise[kind]
        # An overflow in the plain pass leaves nothing to compare with.
        if math.isfinite(limit) and not error_size <= limit:
            return f"its {kind} differ by {error_size:.3g}, and their norm is {size:.3g}"
        # In half precision the noise can exceed the result itself, but it leaves the norm alone.
        found_size = _norm(found[kind])
        if (
            size <= limit < math.inf
            and not size / _NORM_FACTOR <= found_size <= size * _NORM_FACTOR
        ):
            return f"its {kind} have the norm {found_size:.3g}, and not {size:.3g}"
    return None


def _dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """All but a sharded classifier's, which is large and takes no part in the compiled graph."""
    heads = [layer for layer in model.modules() if isinstance(layer, ShardedLinear)]
    shards = {parameter for head in heads for parameter in head.parameters()}
    return [parameter for parameter in model.parameters() if parameter not in shards]


@contextlib.contextmanager
def _without_zero_weights(model: nn.Module) -> Iterator[None]:
    """Fills parameters that are all zero for a while, since they hide a whole residual branch."""
    zeros = [p.detach() for p in _dense_parameters(model) if not p.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weights in zeros:
            weights.copy_(torch.rand(weights.shape, generator=generator) * 0.2 - 0.1)
        yield
    finally:
        for weights in zeros:
            weights.zero_()


def _rounded_otherwise(inputs: Tensor) -> Tensor:
    """`inputs`, changed by about the rounding error of a layer in the pass's precision."""
    device_type = inputs.device.type
    eps = _SMALLEST_EPS
    if torch.is_autocast_enabled(device_type):
        eps = torch.finfo(torch.get_autocast_dtype(device_type)).eps
    elif inputs.is_cuda and inputs.dtype == torch.float32:
        eps = _TF32_EPS
    generator = torch.Generator(inputs.device).manual_seed(0)
    return inputs * torch.empty_like(inputs).uniform_(1 - eps, 1 + eps, generator=generator)


def _trial_pass(
    model: nn.Module, forward: Forward, inputs: Tensor, seed: int
) -> dict[str, list[Tensor]]:
    """Runs forward and backward, and then takes back what that changed."""
    device, buffers = inputs.device, list(model.buffers())
    before = [buffer.clone() for buffer in buffers]
    parameters = [parameter for parameter in _dense_parameters(model) if parameter.requires_grad]
    try:
        with torch.random.fork_rng(devices=[device] if inputs.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if inputs.is_cuda:
                torch.cuda.manual_seed(seed)
            torch.clear_autocast_cache()
            outputs = logits_of(forward(inputs))
            if isinstance(outputs, ShardedLogits):
                outputs = outputs.features
            generator = torch.Generator(device).manual_seed(0)
            weights = torch.randn(outputs.shape, generator=generator, device=device)
            # Of about the size of a mean loss's gradient, which float16 can hold.
            weights /= math.sqrt(weights.numel())
            with torch.autocast(device.type, enabled=False):
                gradients = torch.autograd.grad(
                    outputs, parameters, weights.to(outputs.dtype), materialize_grads=True
                )
        pairs = zip(buffers, before, strict=True)
        changes = [now - old for now, old in pairs if now.is_floating_point()]
    finally:
        # Autocast would otherwise reuse its casts of the trial's weights in the real pass.
        torch.clear_autocast_cache()
        with torch.no_grad():
            for buffer, old in zip(buffers, before, strict=True):
                buffer.copy_(old)
    return {"outputs": [outputs.detach()], "statistics": changes, "gradients": list(gradients)}


def _norm(tensors: Sequence[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in tensors]
    return torch.stack(norms).norm().item() if norms else 0.0


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return _norm([one - other for one, other in zip(first, second, strict=True)])

"""Stochastic depth (Huang et al., 2016) for the residual blocks of any network."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import blocks_of


def add_drop_path(model: nn.Module, rate: float, image: Tensor) -> int:
    """Let each training image skip blocks at random. Returns the number of blocks that may be.

    The chance grows evenly with depth, to `rate` for the last block. `image` (1 x C x H x W) is
    used to find the blocks that add something to their input.
    """
    blocks = [model.get_submodule(path) for path in blocks_of(model)]
    residual = _residual_blocks(model, blocks, image)
    for number, block in enumerate(blocks, 1):
        if block in residual:
            block.register_forward_hook(functools.partial(_drop, rate * number / len(blocks)))
    return len(residual)


def _drop(chance: float, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    if not block.training:
        return output
    before, after = inputs[0], _values(output)
    kept = after.new_empty(len(after), *[1] * (after.ndim - 1)).bernoulli_(1 - chance)
    # Scaled, so that the mean is what validation computes.
    mixed = before + (after - before) * (kept / (1 - chance))
    return (mixed, *output[1:]) if isinstance(output, tuple) else mixed


def _values(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def _residual_blocks(model: nn.Module, blocks: list[nn.Module], image: Tensor) -> set[nn.Module]:
    """Those that pass their input on unchanged when all their weights are zero."""
    calls = {}

    def remember(block: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            calls[block] = (inputs, options)

    hooks = [block.register_forward_pre_hook(remember, with_kwargs=True) for block in blocks]
    try:
        model.eval()(image)
    finally:
        for hook in hooks:
            hook.remove()
    residual = set()
    for block, (inputs, options) in calls.items():
        zeros = {name: torch.zeros_like(value) for name, value in block.named_parameters()}
        ones = torch.ones_like(inputs[0])  # A ReLU after the sum leaves these as they are.
        output = _values(
            torch.func.functional_call(block, zeros, (ones.clone(), *inputs[1:]), options)
        )
        if isinstance(output, Tensor) and torch.equal(output, ones):
            residual.add(block)
    return residual

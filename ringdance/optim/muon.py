"""Muon for convolutions: momentum whose direction is made nearly orthogonal."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ringdance.optim.sgd import SGD, MomentumOptimizer

# The quintic of Jordan et al., tuned to lift small singular values in few rounds.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = 3


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration: keeps the singular vectors, and moves the values towards one.

    `matrix` may be a stack of matrices. Each round multiplies it by a polynomial of its Gram
    matrix, so the rounds work on that small square, and only the last product is large again.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    matrix = matrix / (torch.linalg.matrix_norm(matrix, keepdim=True) + 1e-7)
    gram = matrix @ matrix.mT
    product = factor = _polynomial(gram)
    for _ in range(_ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = _polynomial(gram)
        product = factor @ product
    return product @ matrix


def _polynomial(gram: Tensor) -> Tensor:
    result = (gram @ gram).mul_(_C).add_(gram, alpha=_B)
    result.diagonal(dim1=-2, dim2=-1).add_(_A)
    return result


def descend(weight: Tensor, direction: Tensor, rate: float) -> None:
    """Rescale the filters `weight`, and move them against the orthogonalised `direction`."""
    _descend_together([weight], [direction], rate)


def _descend_together(weights: list[Tensor], directions: list[Tensor], rate: float) -> None:
    """For filter banks of one shape. A GPU then launches each operation once for them all."""
    # The order of the columns does not matter, and this one is that of channels-last weights.
    filters = torch.stack([direction.movedim(1, -1) for direction in directions])
    updates = orthogonalise(filters.flatten(2)).reshape(filters.shape).movedim(-1, 2)
    norms = torch.stack(torch._foreach_norm(weights)).clamp_min(1e-12)
    torch._foreach_mul_(weights, (len(weights[0]) ** 0.5 / norms).unbind())
    torch._foreach_sub_(weights, updates.unbind(), alpha=rate)


class Muon(MomentumOptimizer):
    """Holds each filter bank at the norm sqrt(filters), which takes the place of weight decay.

    torch.optim.Muon takes only matrices, and always iterates in bfloat16, whose rounding would
    make a run depend on the number of ranks.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, momentum: float) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, dict[Tensor, Tensor]] = {}
            for weight in group["params"]:
                direction = self.direction(weight, group["momentum"])
                if direction is not None:
                    by_shape.setdefault(weight.shape, {})[weight] = direction
            for directions in by_shape.values():
                _descend_together(list(directions), list(directions.values()), group["lr"])

    def direction(self, weight: Tensor, momentum: float) -> Tensor | None:
        """Advance the momentum. It treats each number by itself, so `weight` may be a slice."""
        if weight.grad is None:
            return None
        velocity = self.velocity(weight).mul_(momentum).add_(weight.grad)
        return weight.grad.add(velocity, alpha=momentum)


# SGD steps all but the filters, so Muon combines with what SGD combines with.
MUON = replace(
    SGD, defaults={"reference_lr": 0.05, "lr_scaling": "sqrt", "nesterov": True}, uses_muon=True
)

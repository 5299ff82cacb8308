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
    """Newton-Schulz iteration: keeps the singular vectors, and moves the values towards one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=_A)
    return matrix


def descend(weight: Tensor, direction: Tensor, rate: float) -> None:
    """Rescale the filters `weight`, and move them against the orthogonalised `direction`."""
    # The order of the columns does not matter, and this one copies nothing.
    filters = direction.movedim(1, -1)
    update = orthogonalise(filters.flatten(1)).reshape(filters.shape).movedim(-1, 1)
    weight.mul_(len(weight) ** 0.5 / weight.norm().clamp_min(1e-12))
    weight.sub_(update, alpha=rate)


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
            for weight in group["params"]:
                direction = self.direction(weight, group["momentum"])
                if direction is not None:
                    descend(weight, direction, group["lr"])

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

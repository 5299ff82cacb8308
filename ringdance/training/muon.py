"""Muon for convolutions: momentum whose direction is made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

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


class Muon(torch.optim.Optimizer):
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
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
                direction = weight.grad.add(velocity, alpha=group["momentum"])
                # The order of the columns does not matter, and this one copies nothing.
                filters = direction.movedim(1, -1)
                update = orthogonalise(filters.flatten(1)).reshape(filters.shape).movedim(-1, 1)
                weight.mul_(len(weight) ** 0.5 / weight.norm().clamp_min(1e-12))
                weight.sub_(update, alpha=group["lr"])

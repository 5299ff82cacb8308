"""Nesterov's momentum as Sutskever et al. write it, with the rate inside the velocity."""

from collections.abc import Iterable
from typing import Any

import torch


class SutskeverSGD(torch.optim.Optimizer):
    """A gradient keeps the rate of its own step, where torch's SGD applies the latest to all.

    The two agree while the rate is constant.
    """

    def __init__(self, groups: Iterable[Any], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            moves = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(moves, -group["lr"])
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, moves)
            torch._foreach_add_(moves, velocities, alpha=group["momentum"])
            torch._foreach_add_(weights, moves)

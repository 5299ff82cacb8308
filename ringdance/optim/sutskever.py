"""Nesterov's momentum as Sutskever et al. write it, with the learning rate inside the velocity."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ringdance.config.settings import Settings
from ringdance.optim.sgd import SGD, MomentumOptimizer


class SutskeverSGD(MomentumOptimizer):
    """SGD in which a gradient keeps the learning rate of its own step.

    torch's SGD applies the latest learning rate to all gradients. The two agree while it is
    constant.
    """

    velocity_key = "velocity"

    def __init__(self, groups: Iterable[Any], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            velocities = [self.velocity(weight) for weight in weights]
            gradients = [weight.grad for weight in weights]
            moves = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(moves, -group["lr"])
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, moves)
            torch._foreach_add_(moves, velocities, alpha=group["momentum"])
            torch._foreach_add_(weights, moves)


def _build(groups: list[dict[str, Any]], settings: Settings) -> SutskeverSGD:
    return SutskeverSGD(groups, settings.momentum)


SUTSKEVER = replace(SGD, build=_build, state_copies=1, steps_sharded_head=False)

"""Stochastic gradient descent with momentum, by torch's fused kernel."""

from typing import Any

import torch
from torch import Tensor

from ringdance.config.settings import Settings
from ringdance.registry.optimizer_spec import OptimizerSpec


class MomentumOptimizer(torch.optim.Optimizer):
    """An optimizer whose only state is a velocity for each weight. A GPU can undo its steps."""

    velocity_key = "momentum_buffer"

    def velocity(self, weight: Tensor) -> Tensor:
        """Return the velocity of `weight`, which starts as zeros."""
        state = self.state[weight]
        if self.velocity_key not in state:
            state[self.velocity_key] = torch.zeros_like(weight)
        return state[self.velocity_key]


def _build(groups: list[dict[str, Any]], settings: Settings) -> torch.optim.Optimizer:
    nesterov = settings.nesterov and settings.momentum > 0
    return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=nesterov, fused=True)


def momentum_copies(settings: Settings) -> int:
    """Return the size of SGD's state in copies of the weights. It has none without momentum."""
    return 1 if settings.momentum else 0


SGD = OptimizerSpec(
    _build,
    defaults={"reference_lr": 0.1, "lr_scaling": "linear", "weight_decay": 5e-4},
    state_copies=momentum_copies,
    elementwise=True,
    steps_by_bucket=True,
    steps_sharded_head=True,
    built_in=True,
)

"""Parameters that a user's network leaves out of some steps, or of all."""

from typing import Any

import torch
from torch import Tensor

from ringdance import models
from ringdance.strategies.base import Setup, Strategy


class UnusedParameters:
    """Keeps the optimizer off each parameter that no rank has used in a step, as torch does.

    A reduction gives such a parameter a gradient of zero. Weight decay and momentum would then
    move it on several ranks, and not on one. Built-in networks are spared the ranks' vote.
    """

    def __init__(self, setup: Setup, strategy: Strategy) -> None:
        self._is_needed = models.architecture(setup.settings.arch).custom
        self._parameters = setup.parameters
        self._stepped = strategy.optimizer.stepped_tensors
        # Ranks with weights of their own step on their own gradients, and must not wait.
        self._group = None if strategy.own_weights else setup.group
        self._unused: set[Tensor] = set()
        self._hidden: dict[Tensor, Tensor | None] = {}
        if self._is_needed:
            for optimizer in strategy.optimizer.parts:
                optimizer.register_step_pre_hook(self._before_step)
                optimizer.register_step_post_hook(self._after_step)

    def begin_step(self) -> None:
        """Forget the last step, since a strategy may begin to update during backward."""
        self._unused = set()

    def find(self) -> None:
        """Agree on which parameters are unused. All ranks call it after the last backward pass."""
        if not self._is_needed:
            return
        users = torch.tensor([float(p.grad is not None) for p in self._parameters.values()])
        if self._group:
            users = self._group.sum_(users)
        counts = zip(self._parameters, users.tolist(), strict=True)
        self._unused = {self._stepped[name] for name, count in counts if not count}

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self._unused:
                    self._hidden[parameter] = parameter.grad
                    parameter.grad = None
            if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
                _add_missing_momentum(optimizer, group["params"])

    def _after_step(self, *_: Any) -> None:
        """The check of a GPU's overflow guard takes several steps on the same gradients."""
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden.clear()


def _add_missing_momentum(optimizer: torch.optim.SGD, parameters: list[Tensor]) -> None:
    """Fused SGD fails if some of a group's parameters take their first step later than others."""
    stepping = [parameter for parameter in parameters if parameter.grad is not None]
    new = [p for p in stepping if optimizer.state[p].get("momentum_buffer") is None]
    if len(new) < len(stepping):
        for parameter in new:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

"""Adam for gossip, where each rank sees only a small batch (Wang et al. 2025)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class AccumAdam(torch.optim.Optimizer):
    """Adam whose stored moments learn from the mean gradient of each `window` steps.

    That mean is as quiet as a larger batch's gradient, so the second moment does not shrink the
    steps. The weights move in every step. A window of 1 is Adam. The decay is L2.
    """

    decouples_decay = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        window: int = 4,
    ) -> None:
        if window < 1 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("the window must be 1 or more, and the betas from 0 to below 1")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"window": window})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._step_group(group, weights)
        return loss

    def _advanced_state(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64)
            for name in ("exp_avg", "exp_avg_sq", "window_mean"):
                state[name] = torch.zeros_like(weight)
        state["step"] = state["step"].cpu() + 1  # Reading it must not wait for a GPU.
        return state

    def _step_group(self, group: dict[str, Any], weights: list[Any]) -> None:
        (beta1, beta2), window, rate = group["betas"], group["window"], group["lr"]
        states = [self._advanced_state(weight) for weight in weights]
        gradients = [weight.grad for weight in weights]
        if (decay := group["weight_decay"]) and self.decouples_decay:
            torch._foreach_mul_(weights, 1 - rate * decay)
        elif decay:
            gradients = list(torch._foreach_add(gradients, weights, alpha=decay))
        torch._foreach_add_([s["window_mean"] for s in states], gradients, alpha=1 / window)

        windows = [math.ceil(int(state["step"]) / window) for state in states]
        means = torch._foreach_lerp([s["exp_avg"] for s in states], gradients, 1 - beta1)
        spreads = torch._foreach_mul([s["exp_avg_sq"] for s in states], beta2)
        torch._foreach_addcmul_(spreads, gradients, gradients, 1 - beta2)
        torch._foreach_div_(spreads, [1 - beta2**count for count in windows])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, group["eps"])
        torch._foreach_addcdiv_(weights, means, spreads, [-rate / (1 - beta1**k) for k in windows])

        for state in states:
            if int(state["step"]) % window == 0:
                mean = state["window_mean"]
                state["exp_avg"].lerp_(mean, 1 - beta1)
                state["exp_avg_sq"].mul_(beta2).addcmul_(mean, mean, value=1 - beta2)
                mean.zero_()


class AccumAdamW(AccumAdam):
    """`AccumAdam` with AdamW's decay."""

    decouples_decay = True

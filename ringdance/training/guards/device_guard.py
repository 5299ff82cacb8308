"""Skipping a step on the device itself, so that the host need not wait to see the gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringdance.optim.optimizers import Optimizer
from ringdance.optim.sgd import MomentumOptimizer
from ringdance.parallel import in_memory_order
from ringdance.runtime.late_read import LateRead
from ringdance.strategies.base import gradients_of
from ringdance.training.guards.overflow import SkipResult

DEVICES = {"cuda"}
"""On a CPU the answer costs no wait, and the plain way is cheaper."""

CHECKED_STEPS = 2
"""So many are compared with the plain way. A new run's first has no optimizer state yet."""


class Snapshot:
    """Copies of tensors, with a few kernels for any number of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = {tensor.dtype for tensor in tensors}
        self._live = [[_flat(t) for t in tensors if t.dtype == kind] for kind in kinds]
        self._before = [torch.cat(views) for views in self._live]

    def restore_if(self, condition: Tensor) -> None:
        """Put the copies back if `condition` is true, without the host reading it."""
        for views, before in zip(self._live, self._before, strict=True):
            chosen = torch.where(condition, before, torch.cat(views))
            torch._foreach_copy_(views, chosen.split([len(view) for view in views]))


def _flat(tensor: Tensor) -> Tensor:
    return in_memory_order(tensor.detach())


class DeviceGuard:
    """The `OverflowGuard` for GPUs. The host learns of a skip in the next step, without waiting."""

    steps_late = 1

    def __init__(
        self, optimizer: Optimizer, parameters: Sequence[Tensor], buffers: Sequence[Tensor] = ()
    ) -> None:
        self._optimizer, self._parameters, self._buffers = optimizer, parameters, buffers
        self._buffers_before = Snapshot([])
        self._unread: tuple[LateRead, float] | None = None

    @staticmethod
    def serves(optimizer: Optimizer, device: torch.device) -> bool:
        """Whether `device` gains by this guard, and a step of `optimizer` can be undone there."""
        if device.type not in DEVICES or not optimizer.spec.built_in:
            return False
        return all(
            part.defaults.get("fused") or isinstance(part, MomentumOptimizer)
            for part in optimizer.parts
        )

    def begin_step(self) -> None:
        """Copy the buffers, which a skipped step must leave as they were."""
        self._buffers_before = Snapshot(self._buffers)

    def gradient_norm(self) -> Tensor:
        """Return the norm of the gradient, which stays on the device."""
        return nn.utils.get_total_norm(gradients_of(self._parameters), foreach=True)

    @torch.no_grad()
    def step_unless_overflow(self, norm: Tensor, factor: Tensor | float, sums: Tensor) -> Tensor:
        """Step, and undo all of it unless `norm` is finite. Returns whether it was undone."""
        skipped = ~norm.isfinite()
        if isinstance(factor, Tensor) or factor != 1:
            torch._foreach_mul_(gradients_of(self._parameters), factor)
        for part in self._optimizer.parts:
            _step_unless(skipped, part)
        self._buffers_before.restore_if(skipped)
        sums.masked_fill_(skipped, 0)
        return skipped

    def read_skip(self, skipped: Tensor | None = None, scale: float = 1.0) -> SkipResult | None:
        """Begin to read this step's answer, and return that of the step before."""
        earlier, self._unread = self._unread, None
        if skipped is not None:
            self._unread = LateRead(skipped), scale
        if earlier is None:
            return None
        read, scale = earlier
        return SkipResult(bool(read.result().numpy()), scale)


def _step_unless(skipped: Tensor, part: torch.optim.Optimizer) -> None:
    weights = [p for group in part.param_groups for p in group["params"] if p.grad is not None]
    _create_momentum(part, weights)
    if part.defaults.get("fused"):
        vars(part)["found_inf"] = skipped.float()  # As torch's own GradScaler tells them.
        try:
            part.step()
        finally:  # The plain way, which takes over after an error, must not find it.
            del vars(part)["found_inf"]
    else:
        before = Snapshot([*weights, *(t for w in weights for t in part.state[w].values())])
        part.step()
        before.restore_if(skipped)


def _create_momentum(part: torch.optim.Optimizer, weights: Sequence[Tensor]) -> None:
    """A first step that is skipped must leave zeros, where fused SGD would leave raw memory."""
    if isinstance(part, MomentumOptimizer):
        for weight in weights:
            part.velocity(weight)
    elif isinstance(part, torch.optim.SGD) and part.defaults["momentum"]:
        for weight in weights:
            if part.state[weight].get("momentum_buffer") is None:
                part.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

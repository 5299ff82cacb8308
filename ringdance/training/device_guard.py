"""Skipping a step on the device itself, so that the host need not wait to see the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ringdance.optim.muon import Muon
from ringdance.optim.optimizers import Optimizer
from ringdance.optim.sutskever import SutskeverSGD
from ringdance.parallel import in_memory_order
from ringdance.runtime.late_read import LateRead
from ringdance.strategies.base import gradients_of

DEVICES = {"cuda"}
"""On a CPU the answer costs no wait, and the plain way is cheaper."""

CHECKED_STEPS = 2
"""So many are compared with the plain way. A new run's first has no optimizer state yet."""

_STATE_NAMES: dict[type, str] = {
    torch.optim.SGD: "momentum_buffer",
    Muon: "momentum_buffer",
    SutskeverSGD: "velocity",
}


class Snapshot:
    """Copies of tensors, with a few kernels for any number of them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        kinds = {tensor.dtype for tensor in tensors}
        self._live = [[_flat(t) for t in tensors if t.dtype == kind] for kind in kinds]
        self._before = [torch.cat(views) for views in self._live]

    def restore_if(self, condition: Tensor) -> None:
        for views, before in zip(self._live, self._before, strict=True):
            chosen = torch.where(condition, before, torch.cat(views))
            torch._foreach_copy_(views, chosen.split([len(view) for view in views]))


def _flat(tensor: Tensor) -> Tensor:
    return in_memory_order(tensor.detach())


class SkipResult(NamedTuple):
    """On a step that was taken at the loss scale `scale`."""

    skipped: bool
    scale: float


class DeviceGuard:
    """The host learns of a skip one step later, when the device has long decided."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self.checks_left = CHECKED_STEPS
        self._open: tuple[LateRead, float] | None = None

    @staticmethod
    def serves(optimizer: Optimizer, device: torch.device) -> bool:
        known = (
            part.defaults.get("fused") or type(part) in _STATE_NAMES for part in optimizer.parts
        )
        return device.type in DEVICES and all(known)

    @torch.no_grad()
    def update(self, scale: float, largest_norm: float, buffers: Snapshot) -> Tensor:
        """Step, unless the gradient is not finite. Returns whether it was skipped."""
        gradients = gradients_of(self._parameters)
        norm = nn.utils.get_total_norm(gradients, foreach=True) / scale
        skipped = ~norm.isfinite()
        if largest_norm:
            torch._foreach_mul_(gradients, (largest_norm / (norm + 1e-6)).clamp(max=1) / scale)
        elif scale != 1:
            torch._foreach_mul_(gradients, 1 / scale)
        for part in self._optimizer.parts:
            _step_unless(skipped, part)
        buffers.restore_if(skipped)
        return skipped

    def swap_verdict(self, skipped: Tensor | None = None, scale: float = 1.0) -> SkipResult | None:
        """Ask for this step's verdict, if one is given, and return the one before."""
        earlier, self._open = self._open, None
        if skipped is not None:
            self._open = LateRead(skipped), scale
        if earlier is None:
            return None
        read, scale = earlier
        return SkipResult(bool(read.result().numpy()), scale)


def _step_unless(skipped: Tensor, part: torch.optim.Optimizer) -> None:
    weights = [p for group in part.param_groups for p in group["params"] if p.grad is not None]
    # A first step that is skipped must leave zeros, where fused SGD would leave raw memory.
    if (name := _STATE_NAMES.get(type(part))) and (
        part.defaults["momentum"] or not part.defaults.get("fused")
    ):
        for weight in weights:
            if part.state[weight].get(name) is None:
                part.state[weight][name] = torch.zeros_like(weight)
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

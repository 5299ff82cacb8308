"""Choosing the overflow guard. The one for GPUs must first match the host's on real gradients."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ringdance.models import first_line
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Group, ShardedLinear
from ringdance.strategies.base import Strategy, gradient_norm, gradients_of, scale_gradients
from ringdance.training.guards import device_guard
from ringdance.training.guards.device_guard import DeviceGuard
from ringdance.training.guards.overflow import HostGuard, OverflowGuard, SkipCounter, clip_factor
from ringdance.utils import warn

# The two ways round the gradient's factor differently, and Muon magnifies that.
_TOLERATED_SHARE_OF_UPDATE = 0.01
_TOLERATED_ROUNDINGS = 4


class GuardChoice:
    """Holds the guard in use, and falls back to the host's if the device's fails its check."""

    def __init__(
        self,
        on_host: HostGuard,
        model: nn.Module,
        strategy: Strategy,
        skips: SkipCounter,
        group: Group,
    ) -> None:
        self._on_host, self._strategy, self._skips, self._group = on_host, strategy, skips, group
        self.current: OverflowGuard = on_host
        self._checks_left = 0
        is_sharded = any(isinstance(layer, ShardedLinear) for layer in model.modules())
        is_plain = strategy.steps_plainly and not is_sharded
        if is_plain and DeviceGuard.serves(strategy.optimizer, strategy.parameters[0].device):
            buffers = list(model.buffers())
            self.current = DeviceGuard(strategy.optimizer, strategy.parameters, buffers)
            self._checks_left = device_guard.CHECKED_STEPS

    def begin_step(self) -> None:
        """Prepare each guard that may end this step."""
        self.current.begin_step()
        if self._checks_left:
            self._on_host.begin_step()

    def choose(self, scale: float, largest_norm: float) -> OverflowGuard:
        """Return the guard for this step, once the gradients are reduced. All ranks call it."""
        if self._checks_left and not self._passes_check(scale, largest_norm):
            self._skips.count(self.current.read_skip())
            self.current, self._checks_left = self._on_host, 0
        return self.current

    def _passes_check(self, scale: float, largest_norm: float) -> bool:
        """The answer is the same on all ranks, since the two guards differ in their rounding."""
        check = GuardCheck(self._strategy.optimizer, self._strategy.parameters, scale, largest_norm)
        results = self._group.allgather_object((check.fault(), check.is_complete))
        for rank, (fault, _) in enumerate(results):
            if fault:
                if self._group.rank == 0:
                    warn(
                        f"the step that skips on the device failed its self-check on rank {rank}: "
                        f"{fault}. The run falls back to reading each gradient's norm on the "
                        "host, which is slower."
                    )
                return False
        if all(is_complete for _, is_complete in results):
            self._checks_left -= 1
        return True


class _State(NamedTuple):
    """Copies on the host, so that the check takes none of the device's memory."""

    weights: list[Tensor]
    optimizer: dict[str, dict[str, Tensor]]

    def by_name(self) -> dict[str, Tensor]:
        named = {f"parameter {number}": weight for number, weight in enumerate(self.weights)}
        for name, entries in self.optimizer.items():
            named |= {f"{key} of {name}": value for key, value in entries.items()}
        return named


class GuardCheck:
    """Tries the device's guard on the reduced gradients, which are `scale` times too large."""

    def __init__(
        self, optimizer: Optimizer, parameters: Sequence[Tensor], scale: float, largest_norm: float
    ) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._scale, self._largest_norm = scale, largest_norm
        self._norm = gradient_norm(parameters) / scale
        self._gradients = [_on_host(gradient) for gradient in gradients_of(parameters)]
        self._before = self._state()

    @property
    def is_complete(self) -> bool:
        """Whether it tries a step too. A gradient that overflowed can show only the skip."""
        return math.isfinite(self._norm)

    @torch.no_grad()
    def fault(self) -> str | None:
        """Returns what the guard does wrong, or None. Weights, gradients and state are kept."""
        try:
            fault = self._fault_in_skip()
            if fault is None and self.is_complete:
                fault = self._fault_in_step()
        except RuntimeError as error:
            fault = first_line(error)
        self._restore()
        return fault

    def _fault_in_skip(self) -> str | None:
        gradients_of(self._parameters)[-1].fill_(math.nan)
        return self._fault_of_guard(expected=self._before, must_skip=True)

    def _fault_in_step(self) -> str | None:
        self._restore()
        scale_gradients(self._parameters, clip_factor(self._norm, self._largest_norm) / self._scale)
        self._optimizer.step()
        expected = self._state()
        self._restore()
        return self._fault_of_guard(expected, must_skip=False)

    def _fault_of_guard(self, expected: _State, must_skip: bool) -> str | None:
        # It stands for BatchNorm's statistics, which the forward pass changes and a skip restores.
        statistic = self._parameters[0].new_zeros(1)
        guard = DeviceGuard(self._optimizer, self._parameters, [statistic])
        guard.begin_step()
        statistic.add_(1)
        norm = guard.gradient_norm() / self._scale
        factor = clip_factor(norm, self._largest_norm) / self._scale
        guard.read_skip(guard.step_unless_overflow(norm, factor, statistic.clone()))
        result = guard.read_skip()
        occasion = "a gradient of NaN" if must_skip else "a finite gradient"
        if result is None or result.skipped != must_skip:
            return f"it misjudged {occasion}"
        if statistic.item() != (0 if must_skip else 1):
            return f"the buffers were wrong after {occasion}"
        name = _first_difference(self._state(), expected, self._before)
        if name:
            return f"{name} was wrong after {occasion}"
        return None

    def _state(self) -> _State:
        optimizer = {
            name: {key: _on_host(value) for key, value in entries.items()}
            for name, entries in self._optimizer.state_dict().items()
        }
        return _State([_on_host(parameter) for parameter in self._parameters], optimizer)

    def _restore(self) -> None:
        live = [*self._parameters, *gradients_of(self._parameters)]
        for tensor, saved in zip(live, [*self._before.weights, *self._gradients], strict=True):
            tensor.copy_(saved)
        # A copy, since an optimizer on the host would go on with these very tensors.
        self._optimizer.load_state_dict(copy.deepcopy(self._before.optimizer))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _first_difference(found: _State, expected: _State, before: _State) -> str | None:
    wanted, start = expected.by_name(), before.by_name()
    for name, value in found.by_name().items():
        # State that does not exist yet is the same as zeros.
        target = wanted.get(name, torch.zeros_like(value))
        update = target - start.get(name, 0)
        rounding = _TOLERATED_ROUNDINGS * torch.finfo(value.dtype).eps * target.norm()
        if not (value - target).norm() <= _TOLERATED_SHARE_OF_UPDATE * update.norm() + rounding:
            return name
    return None

"""Skipping the steps whose gradient is NaN or infinite, and ending a run that keeps giving them."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from ringdance.parallel import ShardedLinear
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.launch_reports import Diverged
from ringdance.runtime.precision import LossScale
from ringdance.strategies.base import Strategy, copy_all
from ringdance.utils import RunError, printable

# More than it takes the loss scale to fall from its largest value to one.
MOST_SKIPS_IN_A_ROW = 30
DIVERGENCE_REMEDY = (
    "Try a lower --lr, a longer --warmup-epochs, --clip-grad-norm, or --precision fp32."
)

Number = TypeVar("Number", float, Tensor)
"""A value that the host knows, or one that is still on the device."""


def clip_factor(norm: Number, largest_norm: float) -> Number | float:
    """Return the factor that shortens a gradient to `largest_norm`. Zero means no clipping."""
    if not largest_norm:
        return 1.0
    if isinstance(norm, Tensor):
        return (largest_norm / (norm + 1e-6)).clamp(max=1)
    return min(1.0, largest_norm / (norm + 1e-6))


class SkipResult(NamedTuple):
    """Whether a step that was taken at the loss scale `scale` was skipped."""

    skipped: bool
    scale: float


class OverflowGuard(Protocol):
    """Takes the optimizer's step unless the gradient has overflowed.

    `HostGuard` decides on the host, and `DeviceGuard` on a GPU, where that saves a wait.
    """

    steps_late: int
    """How many steps later the host learns of a skip."""

    def begin_step(self) -> None:
        """Remember the model's buffers, since an overflow would spoil BatchNorm's for good."""

    def gradient_norm(self) -> Any:
        """Return the norm of the reduced gradient, with the loss scale in it."""

    def step_unless_overflow(self, norm: Any, factor: Any, sums: Tensor) -> Any:
        """Step with the gradient times `factor`, or zero the `sums`. Returns whether it skipped."""

    def read_skip(self, skipped: Any = None, scale: float = 1.0) -> SkipResult | None:
        """Hand in this step's answer, if there is one, and return the newest that the host has."""


class HostGuard:
    """The `OverflowGuard` that reads the gradient's norm on the host. It serves every strategy."""

    steps_late = 0

    def __init__(
        self, model: nn.Module, strategy: Strategy, head: ShardedLinear | None, clips: bool
    ) -> None:
        self._strategy, self._head, self._clips = strategy, head, clips
        self._buffers = list(model.buffers())
        self._buffers_before = [buffer.clone() for buffer in self._buffers]

    def begin_step(self) -> None:
        copy_all(self._buffers_before, self._buffers)

    def gradient_norm(self) -> float:
        norm = self._strategy.gradient_norm()
        if self._head is None:
            return norm
        of_head = self._head.gradient_norm(exact=self._clips)
        # The shards' exact norm is costly. Without clipping, it only matters whether it is finite.
        if self._clips or not math.isfinite(of_head):
            return math.hypot(norm, of_head)
        return norm

    def step_unless_overflow(self, norm: float, factor: float, sums: Tensor) -> bool:
        if math.isfinite(norm):
            self._strategy.update(factor)
            if self._head:
                self._head.step(self._strategy.optimizer.main, factor)
            return False
        self._strategy.skip()
        copy_all(self._buffers, self._buffers_before)
        if self._head:
            self._head.zero_grad()
        sums.zero_()
        return True

    def read_skip(self, skipped: bool | None = None, scale: float = 1.0) -> SkipResult | None:
        return None if skipped is None else SkipResult(skipped, scale)


class SkipCounter:
    """Counts skipped steps, adapts float16's loss scale, and raises when a run has diverged."""

    def __init__(self, scales_loss: bool, is_same_on_all_ranks: bool) -> None:
        self.loss_scale = LossScale() if scales_loss else None
        self.skipped_steps = 0
        self._skips_in_a_row = 0
        self._is_same_on_all_ranks = is_same_on_all_ranks

    @property
    def scale(self) -> float:
        """The factor on the loss in the coming step."""
        return self.loss_scale.value if self.loss_scale else 1.0

    def count(self, result: SkipResult | None) -> bool:
        """Note one step's result, and return whether that step was skipped."""
        if result is None:
            return False
        self.skipped_steps += result.skipped
        if result.scale > self.scale:  # It comes late, and the scale has been lowered already.
            return result.skipped
        if self.loss_scale:
            self.loss_scale.update(overflowed=result.skipped)
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            cause = f"The gradient was NaN or infinite in {self._skips_in_a_row} steps in a row."
            if self._is_same_on_all_ranks:
                raise AgreedFailure(_divergence(cause))
            raise _divergence(cause)
        return result.skipped

    def state_dict(self) -> dict[str, Any]:
        """Return the counts and the loss scale."""
        return {
            "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
            "skipped_steps": self.skipped_steps,
            "skips_in_a_row": self._skips_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from stored counts. The run may have had another precision then."""
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.skipped_steps, self._skips_in_a_row = state["skipped_steps"], state["skips_in_a_row"]


def diverged(step: int) -> RunError:
    """Return the error for a model that gives NaN or infinity when it is to be saved."""
    cause = f"At step {step} the model gives NaN or infinity, so it is not saved."
    if step == 0:
        return Diverged(
            f"{cause}\nNo step was taken, so check what the model starts from: --weights, "
            "--classifier-std, --std and --precision."
        )
    return _divergence(cause)


def _divergence(cause: str) -> RunError:
    """Only the rank that writes checkpoints knows whether there is one."""
    if not HEARTBEAT.last_save:
        return Diverged(f"{cause}\n{DIVERGENCE_REMEDY}")
    return Diverged(
        f"{cause}\n{DIVERGENCE_REMEDY} The last good checkpoint is untouched: --resume goes on "
        f"from {printable(HEARTBEAT.last_save)}."
    )

"""Every rank takes the same step on the sum of all gradients."""

import math
from collections.abc import Mapping
from typing import ClassVar, TypeVar

from ringdance.parallel import AdasumReducer, Bucket, GradientReducer, step_parameters
from ringdance.strategies.base import Setup, Strategy

Reducer = TypeVar("Reducer", bound=GradientReducer)


class Allreduce(Strategy):
    """Sums the gradients in buckets, each of which leaves as soon as backward has filled it."""

    conflicts: ClassVar[Mapping[str, str]] = {}
    steps_plainly = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reducer = self._make_reducer()

    def describe(self) -> str | None:
        if self.settings.step_in_backward:
            return "allreduce, and each bucket steps when its sum arrives"
        if self.settings.strategy == "allreduce":  # The default needs no line.
            return None
        return super().describe()

    def _make_reducer(self) -> GradientReducer:
        if self.settings.use_adasum:
            return AdasumReducer(self.parameters, self.group, self.settings.fp16_allreduce)
        return self._summing(GradientReducer)

    def _summing(self, kind: type[Reducer]) -> Reducer:
        return kind(
            self.parameters,
            self.group,
            self.bucket_bytes,
            compress=self.settings.fp16_allreduce,
            predivide_factor=self.settings.gradient_predivide_factor,
        )

    def begin_step(self, steps_taken: int) -> None:
        self._reducer.begin_step()

    def expect_last_pass(self) -> None:
        self._reducer.expect_last_pass()

    def finish_reduction(self, scale: float = 1.0) -> None:
        self._reducer.finish_step()


class StepInBackward(Allreduce):
    """Steps each bucket when its sum arrives, so each is also judged, and skipped, by itself."""

    steps_plainly = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reducer.on_sum = self._step_bucket
        self._norms: list[float] = []

    def _step_bucket(self, bucket: Bucket) -> None:
        self._norms.append(bucket.flat.norm().item())
        if math.isfinite(self._norms[-1]):
            step_parameters(self.optimizer.parts, bucket.parameters)

    def begin_step(self, steps_taken: int) -> None:
        super().begin_step(steps_taken)
        self._norms.clear()

    def gradient_norm(self) -> float:
        return math.hypot(*self._norms)

    def update(self, factor: float) -> None:
        assert factor == 1, "clipping and loss scaling are refused with --step-in-backward"

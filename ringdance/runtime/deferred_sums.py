"""Sums over the ranks that are read some steps later, so that no rank waits for a slower one."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from ringdance.parallel import Group, Wait


def without_waiting(group: Group, lead_steps: int) -> int:
    """Returns the fewest `lead_steps` with which a sum blocks no rank. One alone never waits."""
    if group.size == 1:
        return lead_steps
    return max(1, lead_steps)


class DeferredSums:
    """All ranks call each method alike, and so all see a sum after the same step.

    With the strategy's `lead_steps`, every rank has given its part by then.
    """

    def __init__(self, group: Group, name: str, lead_steps: int = 0) -> None:
        self._group, self._name, self._lead_steps = group, name, lead_steps
        self._open: deque[tuple[int, Wait, Tensor, Callable[[Tensor], object]]] = deque()

    def add(self, step: int, own: Tensor, then: Callable[[Tensor], object]) -> None:
        """Once in a step at most. `then` gets the sum of `own`, a tensor on the host."""
        if not self._lead_steps:
            then(self._group.sum_(own))
            return
        total, name = torch.empty_like(own), f"{self._name}.{step % (self._lead_steps + 1)}"
        wait = self._group.start_ordered_sum(own, total, name)
        self._open.append((step + self._lead_steps, wait, total, then))

    def advance(self, step: float) -> None:
        """Deliver what is due after `step`."""
        while self._open and self._open[0][0] <= step:
            _, wait, total, then = self._open.popleft()
            wait()
            then(total)

    def flush(self) -> None:
        self.advance(float("inf"))

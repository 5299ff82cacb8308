"""Sums over the ranks that are read some steps later, so that no rank waits for a slower one."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ringdance.parallel import Group, Wait


def without_waiting(group: Group, lead_steps: int) -> int:
    """Raise `lead_steps` to the least delay at which a deferred sum blocks no rank.

    That is one step on several ranks. A single rank never waits, so it needs no delay.
    """
    if group.size == 1:
        return lead_steps
    return max(1, lead_steps)


class _PendingSum(NamedTuple):
    due_step: int
    wait: Wait
    total: Tensor
    then: Callable[[Tensor], object]


class DeferredSums:
    """Sums tensors over the ranks in the background, and delivers each `lead_steps` later.

    All ranks must make the same calls, so that all see a sum after the same step. With the
    strategy's own `lead_steps`, every rank has contributed by then. With 0, each sum is blocking.
    """

    def __init__(self, group: Group, name: str, lead_steps: int = 0) -> None:
        self._group, self._name, self._lead_steps = group, name, lead_steps
        self._pending: deque[_PendingSum] = deque()

    def add(self, step: int, own: Tensor, then: Callable[[Tensor], object]) -> None:
        """Start summing `own`, a tensor on the host. `then` is called with the sum when it is due.

        Call it at most once in each step.
        """
        if not self._lead_steps:
            then(self._group.sum_(own))
            return
        total = torch.empty_like(own)
        # Sums that are in flight at the same time need different names.
        name = f"{self._name}.{step % (self._lead_steps + 1)}"
        wait = self._group.start_ordered_sum(own, total, name)
        self._pending.append(_PendingSum(step + self._lead_steps, wait, total, then))

    def advance(self, step: float) -> None:
        """Deliver the sums that are due after `step`, and wait for them if necessary."""
        while self._pending and self._pending[0].due_step <= step:
            pending = self._pending.popleft()
            pending.wait()
            pending.then(pending.total)

    def flush(self) -> None:
        """Wait for all pending sums, and deliver them."""
        self.advance(float("inf"))

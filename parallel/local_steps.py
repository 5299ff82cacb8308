"""Ranks that step alone and average now and then: Local SGD, SlowMo and DiLoCo."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .buckets import Bucket, make_buckets
from .group import Group, Wait
from .own_weights import OwnWeights
from .wire import BLOCK, FULL_BITS, RoundedSum, check_bits


class OuterStep(NamedTuple):
    """SGD on the shared weights, whose direction is the ranks' mean change."""

    momentum: float = 0.0
    lr: float = 1.0
    nesterov: bool = False


class _Exchange:
    """One bucket's shared weights, and the sum of how far the ranks have moved from them."""

    def __init__(self, change: Bucket, group: Group, bits: int, outer: OuterStep) -> None:
        self.change, self._group, self._outer = change, group, outer
        self.shared = torch.zeros_like(change.flat)
        self.velocity = torch.zeros_like(change.flat) if outer.momentum else None
        self._total = torch.zeros_like(change.flat)
        is_rounded = bits != FULL_BITS and group.size > 1
        self._rounded = RoundedSum(change.flat, bits, group) if is_rounded else None
        self._wait: Wait | None = None
        self._is_relayed = True

    def measure(self) -> None:
        shared = self.change.views_of(self.shared)
        for own, common, out in zip(self.change.parameters, shared, self.change.views, strict=True):
            torch.sub(own, common, out=out)

    def send(self) -> None:
        if self._rounded:
            self._rounded.start(self.change.flat)
            self._is_relayed = False
        else:
            name = f"change.{self.change.name}"
            self._wait = self._group.start_ordered_sum(self.change.flat, self._total, name)

    def relay(self) -> None:
        if self._rounded and not self._is_relayed:
            self._rounded.relay(self._total)
            self._is_relayed = True

    def wait(self) -> None:
        if self._rounded:
            self._rounded.wait()
        elif self._wait:
            self._wait()
            self._wait = None

    def apply(self) -> None:
        """Take the outer step, and put it in the place of this rank's share of the mean.

        So the rank keeps its steps since `measure`, and what rounding has left out.
        """
        self.wait()
        if self._rounded:
            self._rounded.finish(self.change.flat, self._total)
        direction, outer = self._total, self._outer
        factor = outer.lr / self._group.size
        if self.velocity is not None:
            mean = direction.div_(self._group.size)
            torch.add(mean, self.velocity, alpha=outer.momentum, out=self.velocity)
            direction, factor = self.velocity, outer.lr
            if outer.nesterov:
                direction = mean.add_(self.velocity, alpha=outer.momentum)
        self.shared.add_(direction, alpha=factor)
        self.change.flat.sub_(direction, alpha=factor)
        torch._foreach_sub_(self.change.parameters, self.change.views)


class LocalSteps(OwnWeights):
    """Takes the place of `optimizer.step()`. All ranks must begin with the same weights.

        local = LocalSteps(model.parameters(), group, every=8)
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            local.step(optimizer)
        local.settle()

    Once in `every` steps, the ranks begin to average how far they have moved from the shared
    weights. The result is used `delay` steps later, by default half of `every`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: Group,
        every: int = 8,
        delay: int | None = None,
        outer: OuterStep | None = None,
        wire_bits: int = FULL_BITS,
        bucket_bytes: int = 8 * 2**20,
    ) -> None:
        super().__init__(parameters, group)
        self.every, self.delay = every, every // 2 if delay is None else delay
        if every < 1 or not 0 <= self.delay <= every:
            raise ValueError(f"a delay of {self.delay} does not fit a period of {every} steps")
        check_bits(wire_bits)
        if wire_bits != FULL_BITS and (obstacle := group.swap_obstacle()):
            raise NotImplementedError(f"these ranks cannot send {wire_bits} bits: {obstacle}")
        self.steps_taken = 0
        buckets = make_buckets(self._parameters, bucket_bytes, BLOCK * group.size)
        self._exchanges = [_Exchange(b, group, wire_bits, outer or OuterStep()) for b in buckets]
        self._has_started = self._must_send_again = False
        self._sent_at: int | None = None

    @property
    def lead_steps(self) -> int:
        """A rank that has ended a step knows that all have ended the one so many before it."""
        return self.every + self.delay if self._group.size > 1 else 0

    @torch.no_grad()
    def start(self) -> None:
        """Prepare the first step, also after `load_state_dict`. `step` calls it.

        The present weights become the shared ones, unless there are some. An average that was in
        flight leaves only now, so that a run with no step left has nothing to wait for.
        """
        if not self._has_started:
            self._put([exchange.shared for exchange in self._exchanges], self._parameters)
            self._has_started = True
        if self._must_send_again:
            self._must_send_again = False
            for exchange in self._exchanges:
                exchange.send()

    @torch.no_grad()
    def step(self, *optimizers: torch.optim.Optimizer) -> None:
        """Take the optimizers' step, and average if that is due. To skip a step, give none."""
        self.start()
        for optimizer in optimizers:
            optimizer.step()
        self.steps_taken += 1
        self._advance()
        if self._sent_at is None and self.steps_taken % self.every == 0:
            self._sent_at = self.steps_taken
            for exchange in self._exchanges:
                exchange.measure()
                exchange.send()
            self._advance()

    def _advance(self) -> None:
        if self._sent_at is None:
            return
        age = self.steps_taken - self._sent_at
        if age >= self.delay / 2:
            for exchange in self._exchanges:
                exchange.relay()
        if age >= self.delay:
            for exchange in self._exchanges:
                exchange.apply()
            self._sent_at = None

    @torch.no_grad()
    def settle(self) -> None:
        for exchange in self._exchanges:
            exchange.relay()
        for exchange in self._exchanges:
            exchange.wait()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state. Its lists have one live tensor for each trained parameter.

        `shared` and `velocity` are the same on all ranks. `change` is what is in flight.
        """
        state: dict[str, Any] = {"steps_taken": self.steps_taken}
        velocities = [e.velocity for e in self._exchanges if e.velocity is not None]
        if velocities:
            state["velocity"] = self._views(velocities)
        if self._has_started:
            state["shared"] = self._views([exchange.shared for exchange in self._exchanges])
        if self._sent_at is not None:
            state["change"] = self._views([exchange.change.flat for exchange in self._exchanges])
            state["sent_at"] = self._sent_at
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All ranks call it. Without `shared`, they must have the same weights at the next step."""
        self.settle()
        self.steps_taken, self._sent_at = state["steps_taken"], state.get("sent_at")
        velocities = [e.velocity for e in self._exchanges if e.velocity is not None]
        if velocities and "velocity" in state:
            self._put(velocities, state["velocity"])
        self._has_started = "shared" in state
        if self._has_started:
            self._put([exchange.shared for exchange in self._exchanges], state["shared"])
        if self._sent_at is not None:
            self._put([exchange.change.flat for exchange in self._exchanges], state["change"])
        self._must_send_again = self._sent_at is not None

    def _views(self, flats: Sequence[Tensor]) -> list[Tensor]:
        """Views of one flat tensor for each bucket, in the order of the parameters."""
        views: dict[Tensor, Tensor] = {}
        for exchange, flat in zip(self._exchanges, flats, strict=True):
            bucket = exchange.change
            views.update(zip(bucket.parameters, bucket.views_of(flat), strict=True))
        return [views[parameter] for parameter in self._parameters]

    def _put(self, flats: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for view, value in zip(self._views(flats), values, strict=True):
            view.copy_(value)

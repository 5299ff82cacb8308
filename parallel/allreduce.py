"""Combining the ranks' gradients in flat buckets, while backward still runs."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .buckets import Bucket, make_buckets
from .group import Group, Pending, Wait


class GradientReducer:
    """Sums gradients over a group. Divide each loss by the global number of samples.

    For each optimizer step:

        reducer.begin_step()
        ...                     # any backward passes that only accumulate
        reducer.expect_last_pass()
        loss.backward()         # each bucket leaves as soon as it is full
        reducer.finish_step()   # every .grad now holds the sum

    With `compress`, gradients travel as float16. As in Horovod, what travels is each rank's mean
    gradient divided by `predivide_factor`. If `on_sum` is set, it is called with each bucket as
    soon as its sum has arrived, which may be during backward.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: Group,
        bucket_bytes: int = 8 * 2**20,
        compress: bool = False,
        predivide_factor: float = 1.0,
    ) -> None:
        self.on_sum: Callable[[Bucket], object] | None = None
        self._group = group
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._compress = compress
        # The scale on the wire matters only to float16's range, so spare the passes without it.
        scaled = compress or predivide_factor != 1
        self._scale_before = group.size / predivide_factor if scaled else 1.0
        self._scale_after = 1 / self._scale_before
        self.buckets = self._make_buckets(bucket_bytes)
        self._awaited_gradients: dict[Bucket, int] = {}
        self._in_flight: dict[Bucket, tuple[Tensor, Wait]] = {}
        self._unsent = set(self.buckets)
        self._hooks = []
        for bucket in self.buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                hook = functools.partial(self._on_gradient, bucket, view)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _make_buckets(self, bucket_bytes: int) -> list[Bucket]:
        return make_buckets(self._parameters, bucket_bytes) if self._group.size > 1 else []

    def close(self) -> None:
        """Let go of the parameters, whose gradients then stay local."""
        for hook in self._hooks:
            hook.remove()
        self.buckets, self._unsent = [], set()

    def begin_step(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def expect_last_pass(self) -> None:
        self._awaited_gradients = {bucket: len(bucket.parameters) for bucket in self.buckets}

    @torch.no_grad()
    def finish_step(self) -> None:
        for bucket in self.buckets:
            if bucket in self._unsent:
                # A parameter that this rank did not use may have been used by another.
                for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                    if parameter.grad is None:
                        parameter.grad = view.zero_()
                self._send(bucket)
        for bucket in list(self._in_flight):
            self._receive(bucket, *self._in_flight.pop(bucket))
        self._unsent = set(self.buckets)
        self._awaited_gradients.clear()

    def _receive(self, bucket: Bucket, sent: Tensor, wait: Wait) -> None:
        wait()
        if sent is not bucket.flat:
            bucket.flat.copy_(sent)
        if self._scale_after != 1:
            bucket.flat.mul_(self._scale_after)
        if self.on_sum:
            self.on_sum(bucket)

    @torch.no_grad()
    def _on_gradient(self, bucket: Bucket, view: Tensor, parameter: Tensor) -> None:
        # Copying a step's first gradient is cheaper than zeroing the bucket and adding to it.
        if parameter.grad is not view and parameter.grad is not None:
            parameter.grad = view.copy_(parameter.grad)
        if bucket in self._awaited_gradients:
            self._awaited_gradients[bucket] -= 1
            if self._awaited_gradients[bucket] == 0:
                self._send_full_buckets(bucket)
        for earlier, (_, wait) in list(self._in_flight.items()) if self.on_sum else ():
            if isinstance(wait, Pending) and wait.has_ended():
                self._receive(earlier, *self._in_flight.pop(earlier))

    def _send_full_buckets(self, newest: Bucket) -> None:
        for bucket in self.buckets if self._group.needs_ordered_starts else [newest]:
            if self._awaited_gradients[bucket]:
                return
            if bucket in self._unsent:
                self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        self._unsent.remove(bucket)
        if self._scale_before != 1:
            bucket.flat.mul_(self._scale_before)
        sent = bucket.flat.half() if self._compress else bucket.flat
        self._in_flight[bucket] = sent, self._start(sent, bucket.name)

    def _start(self, tensor: Tensor, name: str) -> Wait:
        return self._group.start_sum_(tensor, name)


class AdasumReducer(GradientReducer):
    """Combines the ranks' mean gradients by Adasum: parallel ones average, orthogonal ones add."""

    def __init__(self, parameters: Iterable[Tensor], group: Group, compress: bool = False) -> None:
        # Adasum weighs each layer by itself, so each parameter is a bucket.
        super().__init__(parameters, group, bucket_bytes=0, compress=compress)
        self._scale_before, self._scale_after = group.size, 1.0

    def _start(self, tensor: Tensor, name: str) -> Wait:
        return self._group.start_adasum_(tensor, name)

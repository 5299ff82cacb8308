"""ZeRO-1: each rank keeps the optimizer's state for an equal slice of every bucket."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from .allreduce import GradientReducer
from .buckets import Bucket, in_memory_order, make_buckets
from .group import Wait


class ZeroReducer(GradientReducer):
    """A `GradientReducer` that leaves each rank the sum of its own slices only.

    `pieces` maps each parameter to the flat run of it that this rank updates, which may be empty.
    The optimizer takes those, and must treat each number by itself, as SGD and Adam do:

        optimizer = torch.optim.AdamW(reducer.pieces.values())
        ...
        reducer.finish_step()     # each piece's .grad now holds the sum
        optimizer.step()
        reducer.share_weights()
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Where each piece lies in its parameter, and in this rank's slice of the bucket.
        self._places: dict[Tensor, tuple[slice, slice]] = {}
        for bucket in self.buckets:
            length = len(self._own_slice(bucket))
            offset = -self._group.rank * length
            for parameter, size in zip(bucket.parameters, bucket.sizes, strict=True):
                start, stop = (min(max(at, 0), length) for at in (offset, offset + size))
                within = slice(start - offset, stop - offset) if stop > start else slice(0)
                self._places[parameter] = within, slice(start, stop)
                offset += size
        self.pieces = {p: self.piece_of(p, p.detach()) for p in self._parameters}

    def _make_buckets(self, bucket_bytes: int) -> list[Bucket]:
        return make_buckets(self._parameters, bucket_bytes, parts=self._group.size)

    def _own_slice(self, bucket: Bucket) -> Tensor:
        return bucket.flat.view(self._group.size, -1)[self._group.rank]

    def piece_of(self, parameter: Tensor, value: Tensor) -> Tensor:
        """A view of this rank's run of `value`, which has the strides of `parameter`."""
        return in_memory_order(value)[self._places[parameter][0]]

    def _start(self, tensor: Tensor, name: str) -> Wait:
        return self._group.start_sum_scatter(tensor, name)

    def _receive(self, bucket: Bucket, sent: Tensor, wait: Wait) -> None:
        own = self._own_slice(bucket).copy_(cast(Tensor, wait()))
        if self._scale_after != 1:
            own.mul_(self._scale_after)
        for parameter in bucket.parameters:
            parameter.grad = None  # It was this rank's share of the sum, and is spent.
            if len(piece := self.pieces[parameter]):
                piece.grad = own[self._places[parameter][1]]

    def gradient_norm(self) -> float:
        """Of the whole gradient. All ranks call it."""
        gradients = [piece.grad for piece in self.pieces.values() if piece.grad is not None]
        own = torch.nn.utils.get_total_norm(gradients).cpu().double().square().view(1)
        return self._group.sum_(own).item() ** 0.5

    @torch.no_grad()
    def join(self, pieces: Mapping[Tensor, Tensor | None]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each parameter in `pieces`, all ranks' values for it, put together in its shape.

        All ranks name the same parameters, with None for an empty piece. It spends the gradients.
        """
        waits = []
        for bucket in self.buckets:
            if named := [parameter for parameter in bucket.parameters if parameter in pieces]:
                own = self._own_slice(bucket)
                for parameter in named:
                    if (piece := pieces[parameter]) is not None:
                        own[self._places[parameter][1]] = piece
                waits.append((bucket, self._group.start_allgather(own, f"join.{bucket.name}")))
        for bucket, wait in waits:
            wholes = zip(bucket.parameters, bucket.views_of(wait()), strict=True)
            yield from ((parameter, whole) for parameter, whole in wholes if parameter in pieces)

    @torch.no_grad()
    def share_weights(self) -> None:
        for parameter, whole in self.join(self.pieces):
            parameter.copy_(whole)

"""Which part of a classifier's weight each rank holds, and moving rows to and from rank 0."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .group import Group, SoloGroup

_PIECE_VALUES = 2**23


def layout_obstacle(
    group: Group, classes: int, features: int, by_class: bool, shard_count: int
) -> str | None:
    """Why these ranks cannot hold such shards, or None if they can."""
    if shard_count < 1 or group.size % shard_count:
        fitting = ", ".join(str(n) for n in range(1, group.size + 1) if group.size % n == 0)
        return f"{shard_count} shards do not divide {group.size} rank(s), as {fitting} would"
    length, noun = (classes, "classes") if by_class else (features, "input features")
    if shard_count > length:
        return f"{shard_count} shards are more than the {length} {noun}"
    return group.split_obstacle()


def _shard(length: int, shards: Group) -> range:
    size, longer = divmod(length, shards.size)
    start = shards.rank * size + min(shards.rank, longer)
    return range(start, start + size + (shards.rank < longer))


@dataclass(frozen=True)
class HeadLayout:
    """A weight of `classes` x `features`, cut by rows (`by_class`) or by columns.

    The ranks of `shards` hold one whole weight between them, and those of `replicas` the same part.
    A bias is cut as the rows are.
    """

    world: Group
    shards: Group
    replicas: Group
    classes: int
    features: int
    by_class: bool = True

    @classmethod
    def split(
        cls, group: Group, classes: int, features: int, by_class: bool, shard_count: int
    ) -> Self:
        if obstacle := layout_obstacle(group, classes, features, by_class, shard_count):
            raise ValueError(obstacle)
        # Neighbouring ranks share a host, and shards exchange more often than replicas.
        shards, replicas = map(group.split, divmod(group.rank, shard_count))
        return cls(group, shards, replicas, classes, features, by_class)

    @classmethod
    def whole(cls, group: Group, classes: int, features: int) -> Self:
        """That of an ordinary layer, of which each rank has a copy."""
        return cls(group, SoloGroup(), group, classes, features)

    @property
    def rows(self) -> range:
        return _shard(self.classes, self.shards) if self.by_class else range(self.classes)

    @property
    def columns(self) -> range:
        return range(self.features) if self.by_class else _shard(self.features, self.shards)

    @property
    def counts_the_bias(self) -> bool:
        """Under a cut by columns all shards hold the bias, and the first speaks for them."""
        return self.by_class or self.shards.rank == 0

    def pieces(self, local: Tensor) -> list[range]:
        """Ranges of global rows, each small enough for one rank to hold."""
        step = max(1, _PIECE_VALUES // (self.features if local.ndim == 2 else 1))
        return [range(self.classes)[at : at + step] for at in range(0, self.classes, step)]

    def _overlap(self, local: Tensor, rows: range) -> tuple[Tensor, tuple[slice, ...]]:
        """This rank's part of the global `rows`, and its place among them."""
        start = max(rows.start, self.rows.start)
        stop = max(start, min(rows.stop, self.rows.stop))
        own = local.detach()[start - self.rows.start : stop - self.rows.start]
        columns = slice(self.columns.start, self.columns.stop)
        return own, (slice(start - rows.start, stop - rows.start), columns)[: local.ndim]

    def _dense(self, local: Tensor, rows: range) -> Tensor:
        return torch.empty((len(rows), self.features)[: local.ndim], dtype=local.dtype)

    def collect(self, local: Tensor, rows: range) -> Tensor | None:
        """Rank 0 gets the global `rows` of a weight, a bias or the like. All ranks call it."""
        own, place = self._overlap(local, rows)
        sends = len(own) and self.replicas.rank == 0 and (local.ndim == 2 or self.counts_the_bias)
        parts = self.world.gather_object((place, own.cpu().numpy()) if sends else None)
        if self.world.rank:
            return None
        dense = self._dense(local, rows)
        for place, values in filter(None, parts):
            dense.numpy()[place] = values
        return dense

    def distribute(self, local: Tensor, rows: range, dense: Tensor | None) -> None:
        """Set the global `rows` of `local` from rank 0's `dense`. All ranks call it."""
        sent = self._dense(local, rows) if dense is None else dense.to("cpu", local.dtype)
        own, place = self._overlap(local, rows)
        own.copy_(self.world.broadcast_(sent.contiguous())[place])

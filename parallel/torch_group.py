"""Groups on torch.distributed, as under torchrun: NCCL for GPU tensors, and Gloo for the rest."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .group import Group, Pending, SoloGroup, Wait
from .notices import Notices, StoredNotices

T = TypeVar("T")

# A rank may wait as long as rank 0 downloads. To find a stuck rank is the caller's job.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_ASKING_SECONDS = 0.02


def start_torch(
    url: str = "env://",
    rank: int = -1,
    size: int = -1,
    local_rank: int | None = None,
    use_nccl: bool = False,
    timeout_seconds: float = 600,
) -> "TorchGroup":
    """Join the ranks that meet at `url`. The time limit is for that alone."""
    timeout = timedelta(seconds=timeout_seconds)
    store, rank, size = next(dist.rendezvous(url, rank, size, timeout=timeout))
    is_reused = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = dist.PrefixStore(_new_prefix(store, rank, size) if is_reused else "ringdance-0", store)
    backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT
    )
    return TorchGroup(local_rank=local_rank, store=store)


def _new_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a prefix for keys, since torchrun's store outlives the ranks that it restarts.

    Its count of restarts will not do, which differs between nodes. So each rank draws a number
    that no earlier rank has had, and rank 0 answers to it.
    """
    if rank:
        prefix = store.get(f"ringdance-prefix-{store.add('ringdance-askers', 1)}").decode()
        store.add(f"{prefix}-members", 1)
        return prefix
    prefix = f"ringdance-{secrets.token_hex(8)}"
    answered = store.add("ringdance-answered", 0)
    while store.add(f"{prefix}-members", 0) < size - 1:
        while answered < store.add("ringdance-askers", 0):
            store.set(f"ringdance-prefix-{answered + 1}", prefix)
            answered = store.add("ringdance-answered", 1)
        time.sleep(_ASKING_SECONDS)
    return prefix


def _pending(works: Sequence[Any], result: Callable[[], T]) -> Pending[T]:
    def wait() -> T:
        for work in works:
            work.wait()
        return result()

    return Pending(wait, lambda: all(work.is_completed() for work in works))


class TorchGroup(Group):
    """All ranks of an initialised torch.distributed, or those of `process_group`."""

    needs_ordered_starts = True
    host_library = "Gloo"

    def __init__(
        self, process_group: Any = None, local_rank: int | None = None, store: Any = None
    ) -> None:
        self._is_world, self._store = process_group is None, store
        # Not the default group, which outlives `close` because other modules hold on to it.
        self._among = self._new_group(None) if self._is_world else process_group
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self._has_nccl = "nccl" in dist.get_backend(process_group)
        self.description = f"torch.distributed on {'NCCL' if self._has_nccl else 'Gloo'}"
        # Buckets leave whenever they are full, so they cannot queue with SyncBatchNorm's sums.
        self.for_buckets = self._new_group(None) if self._is_world else process_group
        self._parts: dict[tuple[int, ...], Group] = {}
        hosts = self.hosts()
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        self.local_rank = neighbours.index(self.rank) if local_rank is None else local_rank
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", len(neighbours)))

    @staticmethod
    def _new_group(ranks: list[int] | None) -> Any:
        return dist.new_group(ranks, timeout=_COLLECTIVE_TIMEOUT)

    def sums_by_nccl(self, device: torch.device) -> bool:
        return self._has_nccl and device.type == "cuda"

    def swaps_by_nccl(self, device: torch.device) -> bool:
        return self.sums_by_nccl(device)

    def _sendable(self, tensor: Tensor) -> Tensor:
        return (tensor if self._has_nccl else tensor.cpu()).detach().contiguous()

    def _start_sum(self, tensor: Tensor, among: Any) -> Pending[Tensor]:
        sent = self._sendable(tensor)
        works = [dist.all_reduce(sent, group=among, async_op=True)] if sent.numel() else []
        return _pending(works, lambda: _put(tensor, sent))

    def sum_(self, tensor: Tensor) -> Tensor:
        return self._start_sum(tensor, self._among)()

    def start_sum_(self, tensor: Tensor, name: str) -> Wait:
        return self._start_sum(tensor, self.for_buckets)

    def start_sum_scatter(self, whole: Tensor, name: str) -> Callable[[], Tensor]:
        if not (self._has_nccl and whole.is_cuda):  # Gloo would sum the whole anyway.
            pending = self._start_sum(whole, self.for_buckets)
            return lambda: pending().chunk(self.size)[self.rank]
        parts = list(whole.chunk(self.size))
        own = torch.empty_like(parts[0])
        work = dist.reduce_scatter(own, parts, group=self.for_buckets, async_op=True)
        return _pending([work], lambda: own)

    def start_allgather(self, rows: Tensor, name: str) -> Callable[[], Tensor]:
        sent = self._sendable(rows)
        whole = sent.new_empty(self.size * len(sent), *sent.shape[1:])
        parts = list(whole.chunk(self.size))
        work = dist.all_gather(parts, sent, group=self.for_buckets, async_op=True)
        return _pending([work], lambda: whole.to(rows.device))

    def start_swap(self, sent: Tensor, received: Tensor, peer: int) -> Wait:
        outgoing, incoming = self._sendable(sent), self._sendable(received)
        among = self.for_buckets
        peer = dist.get_global_rank(among, peer)
        transfers: list[Any] = [(dist.irecv, incoming), (dist.isend, outgoing)]
        if outgoing.is_cuda:
            # A batch is for NCCL a collective, which the ranks without a peer would miss. Single
            # transfers queue in their order, so one of the two must send first.
            transfers = transfers[::-1] if dist.get_rank() < peer else transfers
        works = [start(tensor, peer, among) for start, tensor in transfers]
        return _pending(works, lambda: _put(received, incoming))

    def swap_obstacle(self) -> str | None:
        return None

    def broadcast_(self, tensor: Tensor) -> Tensor:
        sent = self._sendable(tensor)
        dist.broadcast(sent.view(-1).view(torch.uint8), group=self._among, group_src=0)
        return _put(tensor, sent)

    def broadcast_object(self, value: T | None) -> T:
        holder = [value]
        dist.broadcast_object_list(holder, group=self._among, group_src=0)
        return cast(T, holder[0])

    def allgather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self._among)
        return values

    def gather_object(self, value: T) -> list[T]:
        values = None if self.rank else [value] * self.size
        dist.gather_object(value, values, group=self._among, group_dst=0)
        return values or []

    def scatter_object(self, values: Sequence[T] | None) -> T:
        own: list[Any] = [None]
        sent = None if self.rank else list(values or ())
        dist.scatter_object_list(own, sent, group=self._among, group_src=0)
        return own[0]

    def barrier(self) -> None:
        self.sum_(torch.zeros(1))

    def split_obstacle(self) -> str | None:
        return None if self._is_world else "torch.distributed splits only the group of all ranks"

    def split(self, colour: int) -> Group:
        colours = tuple(self.allgather_object(colour))
        if len(set(colours)) in (1, self.size):
            return SoloGroup() if len(set(colours)) > 1 else self
        if obstacle := self.split_obstacle():
            raise NotImplementedError(obstacle)
        if colours not in self._parts:  # All ranks make each group, members or not.
            members = {c: [r for r, own in enumerate(colours) if own == c] for c in colours}
            made = {c: self._new_group(ranks) for c, ranks in members.items()}
            self._parts[colours] = TorchGroup(made[colour], self.local_rank)
        return self._parts[colours]

    def open_notices(self) -> Notices | None:
        if self._store is None:
            return None
        store = self._store.clone()  # A connection serves one thread at a time.

        def read(key: str) -> str | None:
            return store.get(key).decode() if store.check([key]) else None

        return StoredNotices(self.rank, self.size, store.set, read)

    def close(self) -> None:
        if self._is_world:
            dist.destroy_process_group()
            # Gloo joins its threads only when the last reference goes. A thread that frees the last
            # collective's tensors while Python shuts down would abort the process.
            self._among = None


def _put(tensor: Tensor, arrived: Tensor) -> Tensor:
    if arrived.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(arrived)
    return tensor

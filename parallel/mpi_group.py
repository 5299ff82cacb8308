"""A group on any MPI communicator. mpi4py is imported when the first one is made."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from .group import Group, Pending, SoloGroup, Wait
from .mpi_buffers import as_buffer, passes_gpu_memory, stays_on_gpu
from .mpi_progress import Transfer
from .notices import MpiNotices, Notices

T = TypeVar("T")

# MPI has no half-precision types, and sums bfloat16 to garbage without a word.
MPI_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_SWAP_TAG = 0x5157
_MOST_BYTES_IN_ONE_CALL = 2**30  # MPI counts in 32 bits.


def mpi_takes_gpu_memory() -> bool:
    """Whether GPU tensors go to MPI as they are, which the user must ask for."""
    return passes_gpu_memory()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dtype in MPI_TYPES else tensor.float().contiguous()


def _start(
    sent: Tensor,
    received: Tensor,
    post: Callable[[Any, Any], list[Any]],
    is_queued: bool = False,
    through_host: bool = False,
) -> Wait:
    """`post` makes MPI's requests on the two buffers, which are held until the wait."""
    buffers = contextlib.ExitStack()
    outgoing = buffers.enter_context(as_buffer(sent, write=False, through_host=through_host))
    incoming = buffers.enter_context(as_buffer(received, read=False, through_host=through_host))
    gpu = None
    if stays_on_gpu(sent) and not through_host:
        gpu = sent.device
    transfer = Transfer(functools.partial(post, outgoing, incoming), is_queued, gpu)

    def wait() -> None:
        with buffers:
            transfer.wait()

    return Pending(wait, transfer.has_ended)


class MpiGroup(Group):
    description = "MPI"
    host_library = "MPI"

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._in_place = MPI.IN_PLACE
        self.communicator = pkl5.Intracomm(communicator)  # Lifts the limit of 2 GiB on objects.
        self.rank, self.size = communicator.rank, communicator.size
        host = communicator.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.rank, host.size
        host.Free()
        self._parts: dict[tuple[int, ...], Group] = {}

    def sum_(self, tensor: Tensor) -> Tensor:
        wide = _widened(tensor)
        with as_buffer(wide) as buffer:
            self.communicator.Allreduce(self._in_place, buffer)
        return tensor if wide is tensor else tensor.copy_(wide)

    def start_sum_(self, tensor: Tensor, name: str) -> Wait:
        # Ranks may begin their sums in any order, but they wait for them in the same one.
        return lambda: self.sum_(tensor)

    def start_ordered_sum(self, tensor: Tensor, total: Tensor, name: str) -> Wait:
        if tensor.dtype not in MPI_TYPES:
            wide = torch.empty_like(total, dtype=torch.float32)
            wait = self.start_ordered_sum(tensor.float(), wide, name)
            return lambda: (wait(), total.copy_(wide))

        def post(outgoing: Any, incoming: Any) -> list[Any]:
            # Not in place, for which Open MPI sends the whole tensor along a tree.
            return [self.communicator.Iallreduce(outgoing, incoming)]

        # Even a CUDA-aware Open MPI takes no GPU memory in this call.
        return _start(tensor, total, post, through_host=True)

    def start_swap(self, sent: Tensor, received: Tensor, peer: int) -> Wait:
        def post(outgoing: Any, incoming: Any) -> list[Any]:
            # Sending first. Otherwise, over TCP, the peer's bytes can begin before its go-ahead
            # for ours, which then waits behind them: the swap takes twice as long.
            sending = self.communicator.Isend(outgoing, peer, _SWAP_TAG)
            return [sending, self.communicator.Irecv(incoming, peer, _SWAP_TAG)]

        if sent.dtype not in MPI_TYPES:
            sent, received = sent.view(torch.uint8), received.view(torch.uint8)
        return _start(sent, received, post, is_queued=True)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        on_host = tensor.detach().cpu()
        for part in on_host.view(-1).view(torch.uint8).split(_MOST_BYTES_IN_ONE_CALL):
            self.communicator.Bcast(part.numpy())
        return tensor.copy_(on_host) if tensor.is_cuda else tensor

    def allgather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        own = _widened(rows)
        whole = own.new_empty(sum(counts), *rows.shape[1:])
        sizes = [count * rows.shape[1:].numel() for count in counts]
        with as_buffer(own, write=False) as sent, as_buffer(whole, read=False) as received:
            self.communicator.Allgatherv(sent, (received, sizes))
        return whole.to(rows.dtype)

    def sum_scatter_rows(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        wide = _widened(whole)
        own = wide.new_empty(counts[self.rank], *whole.shape[1:])
        sizes = [count * whole.shape[1:].numel() for count in counts]
        with as_buffer(wide, write=False) as sent, as_buffer(own, read=False) as received:
            self.communicator.Reduce_scatter(sent, received, sizes)
        return own.to(whole.dtype)

    def broadcast_object(self, value: T | None) -> T:
        received = self.communicator.bcast(value)
        return cast(T, value if self.rank == 0 else received)  # Rank 0 would get a copy.

    def allgather_object(self, value: T) -> list[T]:
        # pkl5's allgather sends a message from each rank to each, so it is kept for huge objects.
        own = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sizes = np.empty(self.size, np.int64)
        self.communicator.Allgather(np.array([len(own)], np.int64), sizes)
        if sizes.sum() > _MOST_BYTES_IN_ONE_CALL:
            return self.communicator.allgather(value)
        whole = np.empty(sizes.sum(), np.uint8)
        self.communicator.Allgatherv(np.frombuffer(own, np.uint8), (whole, sizes.tolist()))
        return [pickle.loads(part.data) for part in np.split(whole, sizes.cumsum()[:-1])]

    def gather_object(self, value: T) -> list[T]:
        return self.communicator.gather(value) or []

    def scatter_object(self, values: Sequence[T] | None) -> T:
        return self.communicator.scatter(values)

    def barrier(self) -> None:
        self.communicator.Barrier()

    def split_obstacle(self) -> str | None:
        return None

    def split(self, colour: int) -> Group:
        colours = tuple(self.allgather_object(colour))
        if len(set(colours)) in (1, self.size):
            return SoloGroup() if len(set(colours)) > 1 else self
        if colours not in self._parts:  # MPI has a limited number of communicators.
            self._parts[colours] = self._part(self.communicator.Split(colour, self.rank), colours)
        return self._parts[colours]

    def _part(self, communicator: Any, colours: tuple[int, ...]) -> Group:
        return MpiGroup(communicator)

    def open_notices(self) -> Notices | None:
        from mpi4py import MPI

        has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        return MpiNotices(self.communicator.Dup()) if has_threads else None

    def abort(self, exit_code: int) -> NoReturn:
        self.communicator.Abort(exit_code)
        super().abort(exit_code)

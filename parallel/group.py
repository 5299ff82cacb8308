"""The interface of a group of ranks, and the group of one."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from .notices import Notices

T = TypeVar("T")

Wait = Callable[[], object]
"""Blocks until a collective that was started has ended."""


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A `Wait` that can also be asked, without blocking, whether it would return at once."""

    wait: Callable[[], T]
    has_ended: Callable[[], bool]

    def __call__(self) -> T:
        return self.wait()


class Group(ABC):
    """Ranks that work together. All of them call each collective, in the same order.

    Methods that end in an underscore work in place, on contiguous tensors.
    """

    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    description = "one process"
    needs_ordered_starts = False
    """Whether all ranks must also begin their background collectives in the same order."""
    host_library = "this process"
    """What carries the tensors that NCCL does not."""

    def sums_by_nccl(self, device: torch.device) -> bool:
        """Whether gradients on `device` are summed by NCCL."""
        return False

    def swaps_by_nccl(self, device: torch.device) -> bool:
        """Whether `start_swap` moves tensors on `device` by NCCL."""
        return False

    @abstractmethod
    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the ranks, and return it."""

    @abstractmethod
    def start_sum_(self, tensor: Tensor, name: str) -> Wait:
        """Begin `sum_` in the background. `name` is the same on all ranks, and not in flight."""

    def start_ordered_sum(self, tensor: Tensor, total: Tensor, name: str) -> Wait:
        """As `start_sum_`, into `total`. All ranks must begin these sums in the same order."""
        return self.start_sum_(total.copy_(tensor), name)

    def start_sum_scatter(self, whole: Tensor, name: str) -> Callable[[], Tensor]:
        """Begin `sum_scatter_rows` in equal parts. The wait returns this rank's part."""
        return lambda: self.sum_scatter_rows(whole, [len(whole) // self.size] * self.size)

    def start_allgather(self, rows: Tensor, name: str) -> Callable[[], Tensor]:
        """Begin `allgather_rows` of equal parts. The wait returns the whole."""
        return lambda: self.allgather_rows(rows, [len(rows)] * self.size)

    def start_swap(self, sent: Tensor, received: Tensor, peer: int) -> Wait:
        """Begin to trade tensors with one `peer`. All ranks begin their swaps in one order."""
        raise NotImplementedError(self.swap_obstacle())

    def swap_obstacle(self) -> str | None:
        """Why these ranks cannot send to each other singly, or None if they can."""
        return self.split_obstacle()

    @abstractmethod
    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by rank 0's, and return it."""

    @abstractmethod
    def broadcast_object(self, value: T | None) -> T:
        """Rank 0's picklable `value`."""

    @abstractmethod
    def allgather_object(self, value: T) -> list[T]:
        """Every rank's picklable `value`, in the order of ranks."""

    def gather_object(self, value: T) -> list[T]:
        """As `allgather_object`, but only rank 0 can rely on the result."""
        return self.allgather_object(value)

    def scatter_object(self, values: Sequence[T] | None) -> T:
        """This rank's entry of rank 0's picklable `values`."""
        return self.broadcast_object(values)[self.rank]

    def hosts(self) -> list[str]:
        """The name of each rank's host."""
        return self.allgather_object(socket.gethostname())

    def barrier(self) -> None:
        self.allgather_object(None)

    def allgather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """All ranks' `rows` in a new tensor, in the order of ranks. Rank r has `counts[r]`."""
        whole = rows.new_zeros(sum(counts), *rows.shape[1:])
        whole.split(list(counts))[self.rank].copy_(rows)
        return self.sum_(whole)

    def sum_scatter_rows(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        """This rank's `counts[rank]` rows of the sum of `whole`, which may be overwritten."""
        return self.sum_(whole).split(list(counts))[self.rank]

    def split(self, colour: int) -> "Group":
        """The group of the ranks that give the same `colour`, in their order."""
        if obstacle := self.split_obstacle():
            raise NotImplementedError(obstacle)
        return self

    def split_obstacle(self) -> str | None:
        """Why this group cannot be split, or None if it can."""
        return None if self.size == 1 else f"it needs MPI, and these ranks use {self.description}"

    def start_adasum_(self, tensor: Tensor, name: str) -> Wait:
        """As `start_sum_`, combining by Adasum."""
        raise NotImplementedError(self.adasum_obstacle(tensor.device))

    def adasum_obstacle(self, device: torch.device) -> str | None:
        """Why these ranks cannot use Adasum on `device`, or None if they can."""
        return "Adasum needs Horovod"

    def adasum_averaged_ranks(self, device: torch.device) -> int:
        """How many ranks' tensors are simply averaged before Adasum combines the averages."""
        return 1

    def open_notices(self) -> Notices | None:
        """A side channel for another thread, if this group can have one."""
        return None

    def abort(self, exit_code: int) -> NoReturn:
        """End this rank now, and with it the job, without waiting for anyone."""
        os._exit(exit_code)

    def close(self) -> None:  # noqa: B027
        """Leave the group after the last collective."""


class SoloGroup(Group):
    """One process: every collective returns what it was given."""

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor

    def start_sum_(self, tensor: Tensor, name: str) -> Wait:
        return lambda: None

    def broadcast_(self, tensor: Tensor) -> Tensor:
        return tensor

    def broadcast_object(self, value: T | None) -> T:
        return cast(T, value)

    def allgather_object(self, value: T) -> list[T]:
        return [value]

    def adasum_obstacle(self, device: torch.device) -> str | None:
        return None

    def abort(self, exit_code: int) -> NoReturn:
        raise SystemExit(exit_code)


@torch.no_grad()
def broadcast_tensors(group: Group, tensors: Iterable[Tensor]) -> None:
    """Give every rank rank 0's values, bit for bit, whatever their type and memory format."""
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        group.broadcast_(dense.view(-1).view(torch.uint8))
        if not tensor.is_contiguous():
            tensor.copy_(dense)


@torch.no_grad()
def mean_over_ranks(group: Group, tensors: Sequence[Tensor]) -> list[Tensor]:
    """New tensors with the means of `tensors`, from one collective."""
    if not tensors:
        return []
    # In double precision, so that equal single-precision values come back unchanged.
    flat = torch.cat([tensor.reshape(-1).double() for tensor in tensors])
    means = group.sum_(flat).div_(group.size).split([tensor.numel() for tensor in tensors])
    return [mean.view(t.shape).to(t.dtype) for mean, t in zip(means, tensors, strict=True)]

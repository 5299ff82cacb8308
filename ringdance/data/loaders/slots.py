"""Batches that worker processes fill ahead of time, in memory that is shared with the rank."""

import contextlib
import functools
import math
import mmap
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ringdance.data.order import even_part
from ringdance.data.parcel import Parcel, unpacked_job
from ringdance.data.pixels.frames import SQUARE, Frame
from ringdance.data.pixels.views import Chunk
from ringdance.data.uploads import Uploader
from ringdance.data.workers import Workers

Remark = TypeVar("Remark")
"""What a worker says about a row beside filling it, such as its label or why it is broken."""

_MOST_SLOTS, _FEWEST_SLOTS = 4, 2
_WANTED_BYTES = 512 * 2**20


class Request(NamedTuple):
    """One batch: what each row shows, and the height of its images."""

    views: list[Any]
    size: int


class _Submitted(NamedTuple):
    slot: int
    batch: Tensor
    chunks: list[range]


class BatchSlots(Generic[Remark]):
    """Each batch is cut among all workers, so the memory does not grow with their number.

    The memory has a few slots of one batch each. A slot goes back to the workers once the device
    has copied it. `make_job` gets the memory's descriptor, and its result fills a `Chunk`.

    If the job holds a user's objects, `users_code` names them. Rows are RGB bytes in the
    proportions of `frame`, unless `tensor_row` is given, which has their shape and type.
    """

    def __init__(
        self,
        make_job: Callable[[int], Callable[[Chunk], dict[int, Remark]]],
        worker_count: int,
        batch_bytes: int,
        device: torch.device,
        uploader: Uploader | None = None,
        users_code: str | None = None,
        tensor_row: Tensor | None = None,
        frame: Frame = SQUARE,
    ) -> None:
        self._parts, self._slot_bytes = max(1, worker_count), batch_bytes
        self._uploader = uploader or Uploader(device)
        self._tensor_row, self._frame = tensor_row, frame
        self._copy_events: dict[int, Any] = {}  # By slot, while the device may be reading it.
        self.description = f"{worker_count} loader worker(s) per rank"
        wanted = max(_FEWEST_SLOTS, min(_MOST_SLOTS, _WANTED_BYTES // batch_bytes))
        self._slots = wanted if worker_count else 1
        with _anonymous_file() as file:
            file.truncate(self._slots * batch_bytes)
            self._memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
            job_on_memory = functools.partial(make_job, file.fileno())
            if users_code and worker_count:
                self.workers = _users_workers(job_on_memory, worker_count, file, users_code)
            else:
                self.workers = Workers(job_on_memory, worker_count, [file.fileno()])
        self._is_pinned = device.type == "cuda" and _pin(self._memory)

    def render(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, dict[int, Remark]]]:
        """Give each batch on the device, with the remarks by row. It lasts until the next one."""
        self.workers.discard_pending()
        ahead: deque[_Submitted] = deque()
        for number, request in enumerate(requests):
            ahead.append(self._submit(request, number % self._slots))
            if len(ahead) == self._slots:
                yield self._collect(ahead.popleft())
        while ahead:
            yield self._collect(ahead.popleft())

    def _submit(self, request: Request, slot: int) -> _Submitted:
        self._wait_for_copy(slot)
        views, size = request
        row_shape: tuple[int, ...] = (*self._frame.at(size).shape, 3)
        dtype = torch.uint8
        if self._tensor_row is not None:
            row_shape, dtype = self._tensor_row.shape, self._tensor_row.dtype
        offset, row_bytes = slot * self._slot_bytes, math.prod(row_shape) * dtype.itemsize
        assert len(views) * row_bytes <= self._slot_bytes
        parts = min(self._parts, len(views))
        chunks = [even_part(range(len(views)), index, parts) for index in range(parts)]
        for rows in chunks:
            start = offset + rows.start * row_bytes
            self.workers.submit(Chunk(views[rows.start : rows.stop], size, start))
        memory = self._memory[offset : offset + len(views) * row_bytes]
        return _Submitted(slot, memory.view(dtype).view(len(views), *row_shape), chunks)

    def _collect(self, submitted: _Submitted) -> tuple[Tensor, dict[int, Remark]]:
        remarks = {}
        for rows in submitted.chunks:
            for row, remark in self.workers.result().items():
                remarks[rows[row]] = remark
        on_device, self._copy_events[submitted.slot] = self._uploader.upload_shared(submitted.batch)
        return on_device, remarks

    def _wait_for_copy(self, slot: int) -> None:
        """The copy began a step ago, and waits for no kernel, so this seldom takes any time."""
        event = self._copy_events.pop(slot, None)
        if event is not None:
            event.synchronize()

    def close(self) -> None:
        """End the workers, and release the memory's pin."""
        self.workers.close()
        for slot in range(self._slots):
            self._wait_for_copy(slot)
        if self._is_pinned:
            self._is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())


def _users_workers(
    make_job: Callable[[], Any], count: int, memory: BinaryIO, description: str
) -> Workers[Chunk, Any]:
    with _anonymous_file() as file:
        parcel = Parcel.pack(make_job, description, file)
        workers: Workers[Chunk, Any] = Workers(
            functools.partial(unpacked_job, parcel), count, [memory.fileno(), file.fileno()]
        )
    try:
        # An empty chunk shows now, before the run writes anything, whether the job can be made.
        workers.submit(Chunk([], 0, 0))
        workers.result()
    except BaseException:
        workers.close()
        raise
    return workers


def _anonymous_file() -> BinaryIO:
    """Not in /dev/shm, which has 64 MB in a container, and where a killed job would leave it."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("ringdance-batches"), "r+b")
    return tempfile.TemporaryFile()


def _pin(memory: Tensor) -> bool:
    """Let the GPU read `memory` directly, which spares a copy on the host."""
    if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0)):
        return True
    with contextlib.suppress(RuntimeError):  # The next kernel would be blamed for the failure.
        torch.ones(1, device="cuda").add_(1)
    return False

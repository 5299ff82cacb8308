"""Batches of bytes that worker processes render ahead, into memory shared with the rank."""

import contextlib
import functools
import math
import mmap
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ringdance.data.order import even_part
from ringdance.data.pixels.views import Chunk, ChunkRenderer, Failures, Rendering, View
from ringdance.data.uploads import Uploader
from ringdance.data.workers import Workers

_MOST_SLOTS, _FEWEST_SLOTS = 4, 2
_WANTED_BYTES = 512 * 2**20


class Request(NamedTuple):
    views: list[View]
    size: int


class SharedBatches:
    """Each batch is cut among all workers, so the memory does not grow with their number.

    The memory has a few slots of one batch each. A slot goes back to the workers once the device
    has copied it.
    """

    def __init__(
        self,
        rendering: Rendering,
        worker_count: int,
        batch_bytes: int,
        device: torch.device,
        uploader: Uploader | None = None,
    ) -> None:
        self._parts, self._slot_bytes = max(1, worker_count), batch_bytes
        self._uploader = uploader or Uploader(device)
        self._copy_events: dict[int, Any] = {}  # By slot, while the device may be reading it.
        self.description = f"{worker_count} loader worker(s) per rank"
        wanted = max(_FEWEST_SLOTS, min(_MOST_SLOTS, _WANTED_BYTES // batch_bytes))
        self._slots = wanted if worker_count else 1
        with _anonymous_file() as file:
            file.truncate(self._slots * batch_bytes)
            self._memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
            make_job = functools.partial(ChunkRenderer, rendering, file.fileno())
            self.workers = Workers(make_job, worker_count, [file.fileno()])
        self._is_pinned = device.type == "cuda" and _pin(self._memory)

    def render(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, Failures]]:
        """Images (N x S x S x 3) on the device, which last until the next ones are asked for."""
        self.workers.discard_pending()
        ahead: deque[tuple[int, Tensor, list[range]]] = deque()
        for number, request in enumerate(requests):
            ahead.append(self._submit(request, number % self._slots))
            if len(ahead) == self._slots:
                yield self._collect(*ahead.popleft())
        while ahead:
            yield self._collect(*ahead.popleft())

    def _submit(self, request: Request, slot: int) -> tuple[int, Tensor, list[range]]:
        self._wait_for_copy(slot)
        views, size = request
        offset = slot * self._slot_bytes
        shape, parts = (len(views), size, size, 3), min(self._parts, len(views))
        assert math.prod(shape) <= self._slot_bytes
        chunks = [even_part(range(len(views)), index, parts) for index in range(parts)]
        for rows in chunks:
            start = offset + rows.start * size * size * 3
            self.workers.submit(Chunk(views[rows.start : rows.stop], size, start))
        return slot, self._memory[offset : offset + math.prod(shape)].view(shape), chunks

    def _collect(self, slot: int, images: Tensor, chunks: list[range]) -> tuple[Tensor, Failures]:
        failures = {
            rows[row]: cause for rows in chunks for row, cause in self.workers.result().items()
        }
        on_device, self._copy_events[slot] = self._uploader.upload_shared(images)
        return on_device, failures

    def _wait_for_copy(self, slot: int) -> None:
        """The copy began a step ago, and waits for no kernel, so this seldom takes any time."""
        event = self._copy_events.pop(slot, None)
        if event is not None:
            event.synchronize()

    def close(self) -> None:
        self.workers.close()
        for slot in range(self._slots):
            self._wait_for_copy(slot)
        if self._is_pinned:
            self._is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())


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

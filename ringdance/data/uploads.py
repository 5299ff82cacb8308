"""Copies from the host to a GPU that make neither of them wait for the other."""

import socket
from typing import Any

import torch
from torch import Tensor

from ringdance.utils import first_line, warn

DEVICES = {"cuda"}
"""The devices that work through a queue, behind the host. Any other gets a plain copy."""

CHECKED_UPLOADS = 6
"""So many are compared with a plain copy. That is two or three batches."""


class SideStream:
    """A stream for copies, which run while the device computes. All CUDA calls are in here."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch.cpu has the same calls, which do nothing. So the rest can be rehearsed on a CPU.
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream()

    def copy(self, source: Tensor) -> tuple[Tensor, Any]:
        """Returns the copy, which later kernels may use, and an event that marks its end."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            # Only a copy from pinned memory is sure not to block. torch holds on to a new pinned
            # buffer until the copy has ended, and makes none if `source` is pinned already.
            source = source.pin_memory()
        ended = self._api.Event()
        with self._api.stream(self._stream):
            copy = source.to(self._device, non_blocking=True, copy=True)
            ended.record(self._stream)
        computing = self._api.current_stream(self._device)
        ended.wait(computing)  # The stream waits, and not the host.
        if on_gpu:
            # Or else the allocator could give this memory to the next copy while kernels read it.
            copy.record_stream(computing)
        return copy, ended


class Uploader:
    """Brings a rank's batches to its device.

    It compares its first copies with plain ones, and makes only plain ones if they differ. Both
    ways give the same values and need no collective, so each rank decides for itself.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = SideStream(device) if device.type in DEVICES else None
        self._checks_left = CHECKED_UPLOADS

    def upload(self, source: Tensor) -> Tensor:
        """Returns `source` on the device. The caller must not change `source` afterwards."""
        return self.upload_shared(source)[0]

    def upload_shared(self, source: Tensor) -> tuple[Tensor, Any]:
        """As `upload`, for memory that is used again. It also returns an event, or None.

        `source` may be overwritten once the event's `synchronize` has returned.
        """
        if self._stream is None:
            return source.to(self._device), None
        if self._checks_left:
            self._checks_left -= 1
            return self._checked_copy(self._stream, source)
        return self._stream.copy(source)

    def _checked_copy(self, stream: SideStream, source: Tensor) -> tuple[Tensor, Any]:
        try:
            copy, ended = stream.copy(source)
            # Queued before the plain copy, whose wait would hide a missing one.
            as_kernels_see_it = copy.clone()
            if torch.equal(as_kernels_see_it, source.to(self._device)):
                return copy, ended
            fault = "it gave other values than a plain copy"
        except RuntimeError as error:
            fault = first_line(error)
        warn(
            f"the copy of batches on a side stream failed its self-check on {self._device} of "
            f"{socket.gethostname()}: {fault}. The run falls back to blocking copies, which are "
            "slower."
        )
        self._stream = None
        return source.to(self._device), None

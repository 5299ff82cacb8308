"""Reads a value from a GPU without waiting for all the work in its queue."""

import torch
from torch import Tensor


class LateRead:
    """Starts an asynchronous copy of `tensor` to the host.

    Ask for the result only after queuing more work, so that the GPU stays busy meanwhile.
    """

    def __init__(self, tensor: Tensor) -> None:
        # From a GPU, torch makes such a copy into pinned memory.
        self._on_host = tensor.to("cpu", non_blocking=True, copy=True)
        self._arrived = None
        if tensor.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(tensor.device))

    def result(self) -> Tensor:
        """Wait for the copy, but for nothing that was queued after it, and return the copy."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._on_host

"""The working memory of the convolutions' kernels."""

import contextlib
import ctypes
import mmap
import threading

import torch
from torch import Tensor


class _Scratch(threading.local):
    """One area for all layers. A transform touches a hundred pages at once, so they are huge."""

    area = torch.empty(0)

    def of(self, size: int) -> Tensor:
        if size > len(self.area):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self.area = torch.frombuffer(pages, dtype=torch.uint8)
        return self.area


_SCRATCH = _Scratch()


def call_with_scratch(library: ctypes.CDLL, function: str, job: ctypes.Structure) -> None:
    """Give `job` the scratch area that the kernel asks for, and call the kernel's `function`."""
    library.scratch_size.restype = ctypes.c_long
    job.scratch = _SCRATCH.of(library.scratch_size(ctypes.byref(job))).data_ptr()
    getattr(library, function)(ctypes.byref(job))

"""Tensors as buffers for MPI. GPU tensors pass through host memory, unless the user says not to."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# An MPI cannot be asked whether it takes GPU memory. Open MPI 4 answers for how it was compiled,
# even where the support is switched off, and then crashes on the first GPU address.
CUDA_AWARE_VARIABLE = "RINGDANCE_CUDA_AWARE_MPI"


@functools.cache
def _mpi_denies_cuda_support() -> bool:
    """An MPI's no can be trusted, unlike its yes. Some have no way to answer."""
    from mpi4py import MPI

    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and not query()


def cuda_aware_mistake() -> str | None:
    """What is wrong with the user's switch and what to do about it, or None."""
    value = os.environ.get(CUDA_AWARE_VARIABLE, "")
    if value not in ("", "0", "1"):
        return f"{CUDA_AWARE_VARIABLE} cannot be {value}.\nSet it to 1 or 0, or unset it."
    if value == "1" and _mpi_denies_cuda_support():
        return (
            f"{CUDA_AWARE_VARIABLE} is 1, but this MPI has no CUDA support.\n"
            "Unset it, or load a CUDA-aware MPI and rebuild Horovod for it."
        )
    return None


def passes_gpu_memory() -> bool:
    """Whether MPI is given the addresses of GPU tensors."""
    return os.environ.get(CUDA_AWARE_VARIABLE) == "1" and not _mpi_denies_cuda_support()


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def stays_on_gpu(tensor: Tensor) -> bool:
    """Whether `as_buffer` gives MPI this tensor's GPU address, unless it is told not to."""
    return _is_on_gpu(tensor) and tensor.numel() > 0 and passes_gpu_memory()


@contextlib.contextmanager
def as_buffer(
    tensor: Tensor, read: bool = True, write: bool = True, through_host: bool = False
) -> Iterator[Any]:
    """A contiguous `tensor` as MPI can take it: in place, or else through pinned host memory.

    `read` and `write` say what MPI will do with it. Any thread may hand the buffer to MPI.
    """
    tensor = tensor.detach()
    if not _is_on_gpu(tensor):
        yield tensor.numpy()
    elif stays_on_gpu(tensor) and not through_host:
        torch.cuda.current_stream(tensor.device).synchronize()  # MPI knows no streams.
        yield _view_by_address(tensor)
    else:
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        if read:
            on_host.copy_(tensor)
        yield on_host.numpy()
        if write:
            tensor.copy_(on_host, non_blocking=True)


def _view_by_address(tensor: Tensor) -> memoryview:
    """mpi4py could ask the tensor itself, but that fails in a thread whose device is another."""
    from mpi4py import MPI

    if not tensor.is_contiguous():
        raise ValueError("MPI takes only contiguous tensors")
    type_code: Any = torch.empty(0, dtype=tensor.dtype).numpy().dtype.char
    memory: Any = MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
    return memoryview(memory).cast(type_code)

"""What `MpiGroup` hands to a real MPI, with host tensors that pass for a GPU's."""

import contextlib
import os
import threading
import time
from unittest import mock

import numpy as np
import torch

from parallel import MpiGroup, mpi_buffers, mpi_group
from parallel.mpi_buffers import CUDA_AWARE_VARIABLE


class Spy:
    """Passes each call on to `communicator`, and keeps its name, its thread and its arguments."""

    def __init__(self, communicator):
        self._communicator, self.calls = communicator, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, threading.current_thread().name, arguments))
            return getattr(self._communicator, name)(*arguments)

        return call


def spied_on(group):
    spied = MpiGroup(group.communicator.Dup())
    spied.communicator = Spy(spied.communicator)
    return spied, spied.communicator.calls


@contextlib.contextmanager
def as_if_on_gpus(is_asked_for):
    """With an MPI that claims CUDA support. Gives the names of the threads that set their GPU."""
    threads = []
    with (
        mock.patch.dict(os.environ, {CUDA_AWARE_VARIABLE: "1"} if is_asked_for else {}),
        mock.patch.object(mpi_buffers, "_is_on_gpu", lambda _: True),
        mock.patch.object(mpi_buffers, "_mpi_denies_cuda_support", lambda: False),
        mock.patch("torch.cuda.current_stream"),
        mock.patch(
            "torch.cuda.set_device", lambda _: threads.append(threading.current_thread().name)
        ),
        # As torch does in a thread that is on another GPU.
        mock.patch.object(torch.Tensor, "__dlpack__", side_effect=BufferError),
    ):
        yield threads


def address(buffer):
    return np.asarray(buffer).ctypes.data


def check_gpu_memory_goes_to_mpi_only_when_asked(group):
    spied, calls = spied_on(group)
    rank_sum, counts = sum(range(group.size)), [1] * group.size
    for is_asked_for in (False, True):
        with as_if_on_gpus(is_asked_for):
            assert mpi_group.mpi_takes_gpu_memory() == is_asked_for
            for dtype in mpi_group.MPI_TYPES:
                own = torch.full((2, 3), group.rank, dtype=dtype)
                assert (spied.sum_(own) == rank_sum).all()
                assert (address(calls[-1][2][1]) == own.data_ptr()) == is_asked_for
            own = torch.full((1, 2), float(group.rank))
            assert spied.allgather_rows(own, counts)[:, 1].tolist() == list(range(group.size))
            assert (spied.sum_scatter_rows(own.repeat(group.size, 1), counts) == rank_sum).all()

            total = torch.empty_like(own)
            spied.start_ordered_sum(own, total, "sum")()
            name, _, buffers = calls[-1]
            assert name == "Iallreduce"
            assert {own.data_ptr(), total.data_ptr()}.isdisjoint(map(address, buffers))
            assert (total == rank_sum).all()


def check_the_progress_thread_can_post_gpu_swaps(group):
    """Only two swaps are posted at once. The odd ranks come late, so their peers' others queue."""
    spied, calls = spied_on(group)
    sent, received = torch.full((6, 5), 1.0 + group.rank), torch.zeros(6, 5)
    with as_if_on_gpus(is_asked_for=True) as threads:
        if group.rank % 2 == 1:
            group.barrier()
        pairs = zip(sent, received, strict=True)
        waits = [spied.start_swap(*pair, group.rank ^ 1) for pair in pairs]
        if group.rank % 2 == 0:
            group.barrier()
        deadline = time.monotonic() + 100
        while not received.all():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        for wait in waits:
            wait()
    assert (received == 1 + (group.rank ^ 1)).all()
    if group.rank % 2 == 0:
        assert [thread for name, thread, _ in calls if name == "Isend"].count("mpi-progress") == 4
        assert threads == ["mpi-progress"]


def check_small_objects_take_one_collective(group):
    spied, calls = spied_on(group)
    values = [("x" * 50 * rank, np.arange(rank).tolist()) for rank in range(group.size)]
    assert spied.allgather_object(values[group.rank]) == values
    assert [name for name, _, _ in calls] == ["Allgather", "Allgatherv"]
    assert spied.allgather_object(np.arange(3))[-1].flags.writeable
    with mock.patch.object(mpi_group, "_MOST_BYTES_IN_ONE_CALL", 100):
        assert spied.allgather_object(values[group.rank]) == values
    assert calls[-1][0] == "allgather"


def check_mpi(group):
    check_gpu_memory_goes_to_mpi_only_when_asked(group)
    check_the_progress_thread_can_post_gpu_swaps(group)
    check_small_objects_take_one_collective(group)

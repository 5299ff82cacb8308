"""Groups under horovodrun and mpirun. Horovod and MPI are imported by `start_horovod` alone."""

import functools
import os
import pickle
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from parallel.group import Group, Wait

T = TypeVar("T")

_TUNED_VARIABLES = {
    # Open MPI otherwise spins in Horovod's thread, and takes half of a busy core.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # What Horovod fuses depends on timing, and rounding would follow. Our buckets are fixed.
    "HOROVOD_FUSION_THRESHOLD": "0",
}
# On CPUs each wake-up of Horovod's thread interrupts the arithmetic. Longer cycles than this, in
# milliseconds, delay the last bucket by more than they save.
_CPU_VARIABLES = {"HOROVOD_CYCLE_TIME": "2"}


class HorovodUnavailable(Exception):
    """Horovod, its torch extension or MPI cannot be loaded."""


def start_horovod() -> Group:
    """Join the ranks that the launcher started. Variables that the user has set win."""
    tuned = _TUNED_VARIABLES | ({} if torch.cuda.is_available() else _CPU_VARIABLES)
    for name, value in tuned.items():
        os.environ.setdefault(name, value)
    try:
        import horovod.torch as hvd

        # Where the extension is missing or fails to load, the import succeeds without `init`.
        if not hasattr(hvd, "init"):
            raise ImportError("its extension for this torch is missing or does not load")
        if os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo":
            communicator = None
        else:
            # MPI starts here, not in Horovod: whoever starts it also finalises it.
            from mpi4py import MPI

            communicator = MPI.COMM_WORLD
    except (ImportError, OSError, RuntimeError) as error:
        raise HorovodUnavailable(str(error).strip().partition("\n")[0]) from error
    if communicator is None:
        hvd.init()
        return HorovodGroup(hvd)
    hvd.init(comm=communicator)
    return MpiHorovodGroup(hvd, communicator.Dup())


class HorovodGroup(Group):
    """All ranks, with every collective through Horovod. It needs no MPI, so it suits Gloo."""

    description = "Horovod on Gloo"

    def __init__(self, hvd: Any) -> None:
        self._hvd = hvd
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()

    def sum_(self, tensor: Tensor) -> Tensor:
        self.start_sum_(tensor, f"sum.{tensor.dtype}.{tensor.numel()}")()
        return tensor

    def start_sum_(self, tensor: Tensor, name: str) -> Wait:
        return self._start_allreduce(tensor, name, self._hvd.Sum)

    def start_adasum_(self, tensor: Tensor, name: str) -> Wait:
        return self._start_allreduce(tensor, name, self._hvd.Adasum)

    def _start_allreduce(self, tensor: Tensor, name: str, op: int) -> Wait:
        if tensor.is_cuda and not self._hvd.cuda_built():
            on_host = tensor.cpu()
            wait = self._start_allreduce(on_host, name, op)
            return lambda: (wait(), tensor.copy_(on_host))
        handle = self._hvd.allreduce_async_(tensor, name=name, op=op)
        return functools.partial(self._hvd.synchronize, handle)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self._hvd.broadcast_(tensor.cpu(), 0, name="broadcast"))

    def broadcast_object(self, value: T | None) -> T:
        return cast(T, self.allgather_object(value if self.rank == 0 else None)[0])

    def allgather_object(self, value: T) -> list[T]:
        # Horovod's own functions for objects convert byte by byte: 0.3 s for each megabyte.
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = self._hvd.allgather(torch.tensor([len(own)]), name="object.sizes")
        parts = self._hvd.allgather(own, name="object.bytes").split(sizes.tolist())
        return [pickle.loads(part.numpy().data) for part in parts]

    def adasum_obstacle(self, device: torch.device) -> str | None:
        return None if self.size == 1 else "Horovod has no Adasum on Gloo"

    def close(self) -> None:
        self._hvd.shutdown()


class MpiHorovodGroup(HorovodGroup):
    """All ranks under MPI. Blocking collectives go straight to MPI, and skip Horovod's cycle."""

    description = "Horovod on MPI"
    # MPI has no half-precision types, and sums bfloat16 to garbage without a word.
    _MPI_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)

    def __init__(self, hvd: Any, communicator: Any) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        super().__init__(hvd)
        self._in_place = MPI.IN_PLACE
        self.communicator = pkl5.Intracomm(communicator)  # Lifts the limit of 2 GiB on objects.

    def sum_(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda or tensor.dtype not in self._MPI_TYPES:
            return super().sum_(tensor)
        self.communicator.Allreduce(self._in_place, tensor.detach().numpy())
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        on_host = tensor.detach().cpu()
        for part in on_host.view(-1).view(torch.uint8).split(2**30):  # MPI counts in 32 bits.
            self.communicator.Bcast(part.numpy())
        return tensor.copy_(on_host) if tensor.is_cuda else tensor

    def broadcast_object(self, value: T | None) -> T:
        received = self.communicator.bcast(value)
        return cast(T, value if self.rank == 0 else received)  # Rank 0 would get a copy.

    def allgather_object(self, value: T) -> list[T]:
        return self.communicator.allgather(value)

    def gather_object(self, value: T) -> list[T]:
        return self.communicator.gather(value) or []

    def barrier(self) -> None:
        self.communicator.Barrier()

    def adasum_averaged_ranks(self, device: torch.device) -> int:
        return self.local_size if device.type == "cuda" and self._hvd.nccl_built() else 1

    def adasum_obstacle(self, device: torch.device) -> str | None:
        on_nccl = device.type == "cuda" and self._hvd.nccl_built()
        if on_nccl and not self._hvd.is_homogeneous():
            return "Adasum on GPUs needs the same number of ranks on every host"
        count = self.size // self.adasum_averaged_ranks(device)
        if count & (count - 1):
            return f"Adasum needs 1, 2, 4, 8, ... {'hosts' if on_nccl else 'ranks'}, not {count}"
        return None

    def abort(self, exit_code: int) -> NoReturn:
        self.communicator.Abort(exit_code)
        super().abort(exit_code)

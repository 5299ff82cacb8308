"""Groups under horovodrun and mpirun. Horovod and MPI are imported by `start_horovod` alone."""

import functools
import os
import pickle
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .group import Group, Pending, Wait
from .horovod_variables import DYNAMIC_SETS, adopt_first_ranks_variables, tuned_variables
from .mpi_buffers import cuda_aware_mistake
from .mpi_group import MpiGroup
from .notices import Notices, StoredNotices

T = TypeVar("T")

MOST_BYTES_BESIDE_NCCL = 256 * 2**10
"""A blocking collective up to this size goes through MPI, even where there is NCCL.

Through Horovod it would wait for the next cycle, which takes longer than a small copy to the host.
An NCCL communicator of our own is no way out: beside Horovod's thread, it could deadlock.
"""
_STORE_SECONDS = 5


class HorovodUnavailable(Exception):
    """Horovod, its torch extension or MPI cannot be loaded."""


class UnsuitableMpi(HorovodUnavailable):
    """MPI has started, but cannot do what the job needs. The text has the cause and the remedy."""


def start_horovod(
    sums_gradients: bool = True, sums_in_layers: bool = False, may_split: bool = True
) -> Group:
    """Join the ranks that the launcher started. Variables that the user has set win.

    The arguments change only the speed. They say whether the job will sum gradients at all,
    whether its layers will wait for sums as SyncBatchNorm's do, and whether it may `split` the
    ranks. Without `may_split`, the parts of a split use MPI even where there is NCCL.
    """
    on_gloo = os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"
    tuned = tuned_variables(torch.cuda.is_available(), on_gloo, sums_gradients, sums_in_layers)
    for name, value in tuned.items():
        os.environ.setdefault(name, value)
    try:
        import horovod.torch as hvd

        # Where the extension is missing or fails to load, the import succeeds without `init`.
        if not hasattr(hvd, "init"):
            raise ImportError("its extension for this torch is missing or does not load")
        if on_gloo:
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
    # NCCL among some of the ranks needs process sets, which cost an allgather in every cycle. They
    # cannot be allowed later: with our variables set, a second hvd.init crashes.
    if may_split and torch.cuda.is_available() and hvd.nccl_built() and communicator.size > 3:
        os.environ.setdefault(DYNAMIC_SETS, "1")
    adopt_first_ranks_variables(communicator)
    _refuse_unsuitable_mpi(communicator)
    hvd.init(comm=communicator)
    # Before Adasum on a GPU tensor, Horovod forks the rank to ask whether there is a GPU. A fork
    # from a backward hook, with MPI and CUDA running, can hang. The tensor has given the answer.
    hvd.mpi_ops.gpu_available = lambda _framework: True
    return MpiHorovodGroup(hvd, communicator.Dup())


def _refuse_unsuitable_mpi(communicator: Any) -> None:
    """Raise on all ranks if the MPI of one will not do."""
    from mpi4py import MPI

    own = cuda_aware_mistake()
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        own = (
            "MPI has started without MPI_THREAD_MULTIPLE, and both Horovod's thread and the "
            "trainer's call it.\nUnset MPI4PY_RC_THREAD_LEVEL and MPI4PY_RC_THREADS, or use an MPI "
            "that was built for threads. horovodrun --gloo and torchrun need no MPI."
        )
    for mistake in communicator.allgather(own):
        if mistake:
            raise UnsuitableMpi(mistake)


def _pending(hvd: Any, handle: int) -> Pending[Tensor]:
    return Pending(functools.partial(hvd.synchronize, handle), functools.partial(hvd.poll, handle))


class HorovodGroup(Group):
    """All ranks, with every collective through Horovod. It needs no MPI, so it suits Gloo."""

    description = "Horovod on Gloo"
    host_library = "Gloo"

    def __init__(self, hvd: Any) -> None:
        self._hvd = hvd
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()

    def sums_by_nccl(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(self._hvd.nccl_built())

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
            pending = _pending(self._hvd, self._hvd.allreduce_async_(on_host, name=name, op=op))
            return Pending(lambda: tensor.copy_(pending()), pending.has_ended)
        return _pending(self._hvd, self._hvd.allreduce_async_(tensor, name=name, op=op))

    def start_sum_scatter(self, whole: Tensor, name: str) -> Callable[[], Tensor]:
        return self._start_new(self._hvd.reducescatter_async, whole, name=name, op=self._hvd.Sum)

    def start_allgather(self, rows: Tensor, name: str) -> Callable[[], Tensor]:
        return self._start_new(self._hvd.allgather_async, rows, name=name)

    def _start_new(self, start: Any, tensor: Tensor, **arguments: Any) -> Pending[Tensor]:
        sent = tensor if self._hvd.cuda_built() else tensor.cpu()
        pending = _pending(self._hvd, start(sent, **arguments))
        return Pending(lambda: pending().to(tensor.device), pending.has_ended)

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

    def open_notices(self) -> Notices | None:
        """Through the key-value store with which horovodrun connects the ranks."""
        host, port = (os.environ.get(f"HOROVOD_GLOO_RENDEZVOUS_{n}") for n in ("ADDR", "PORT"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(key: str, text: str | None = None) -> str | None:
            url, method = f"http://{host}:{port}/ringdance/{key}", "PUT" if text else "GET"
            request = urllib.request.Request(url, text.encode() if text else None, method=method)
            try:
                with opener.open(request, timeout=_STORE_SECONDS) as reply:
                    return reply.read().decode()
            except urllib.error.HTTPError:  # The key is not set yet.
                return None

        return StoredNotices(self.rank, self.size, ask, ask) if host and port else None

    def close(self) -> None:
        self._hvd.shutdown()


class _ProcessSet(MpiGroup):
    """An MPI communicator that is also one of Horovod's process sets, for the sake of NCCL."""

    def __init__(self, hvd: Any, communicator: Any, process_set: Any) -> None:
        super().__init__(communicator)
        self._hvd, self._process_set = hvd, process_set

    def _by_nccl(self, device: torch.device) -> bool:
        return device.type == "cuda" and bool(self._hvd.nccl_built())

    def sums_by_nccl(self, device: torch.device) -> bool:
        return self._by_nccl(device)

    def _blocks_on_nccl(self, like: Tensor, values: int) -> bool:
        """Whether a blocking collective on so many `values` is worth the wait for a cycle."""
        return self._by_nccl(like.device) and values * like.itemsize > MOST_BYTES_BESIDE_NCCL

    def sum_(self, tensor: Tensor) -> Tensor:
        if not self._blocks_on_nccl(tensor, tensor.numel()):
            return super().sum_(tensor)
        # Horovod has no bfloat16.
        sent = tensor.float() if tensor.dtype == torch.bfloat16 else tensor.detach()
        name, among = f"sum.{sent.dtype}.{sent.numel()}", self._process_set
        self._hvd.allreduce_(sent, name=name, op=self._hvd.Sum, process_set=among)
        return tensor.copy_(sent) if sent.dtype != tensor.dtype else tensor

    def start_ordered_sum(self, tensor: Tensor, total: Tensor, name: str) -> Wait:
        if not self._by_nccl(tensor.device) or tensor.dtype == torch.bfloat16:
            return super().start_ordered_sum(tensor, total, name)
        way = {"name": name, "op": self._hvd.Sum, "process_set": self._process_set}
        return _pending(self._hvd, self._hvd.allreduce_async_(total.copy_(tensor), **way))

    # Horovod's allgather is not always built on NCCL, and its reduce-scatter takes no counts.
    def allgather_rows(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        if self._blocks_on_nccl(rows, sum(counts) * rows.shape[1:].numel()):
            return Group.allgather_rows(self, rows, counts)
        return super().allgather_rows(rows, counts)

    def sum_scatter_rows(self, whole: Tensor, counts: Sequence[int]) -> Tensor:
        if self._blocks_on_nccl(whole, whole.numel()):
            return Group.sum_scatter_rows(self, whole, counts)
        return super().sum_scatter_rows(whole, counts)


class MpiHorovodGroup(_ProcessSet, HorovodGroup):
    """All ranks under MPI.

    Blocking collectives go straight to MPI and skip Horovod's cycle, but for large ones on GPUs.
    """

    description = "Horovod on MPI"
    start_sum_ = HorovodGroup.start_sum_

    def __init__(self, hvd: Any, communicator: Any) -> None:
        super().__init__(hvd, communicator, hvd.global_process_set)
        self._process_sets: dict[tuple[int, ...], Any] = {}
        self._has_equal_hosts = len(set(self.allgather_object(self.local_size))) == 1

    def _part(self, communicator: Any, colours: tuple[int, ...]) -> Group:
        if os.environ.get(DYNAMIC_SETS) != "1":
            return MpiGroup(communicator)
        members = {c: tuple(r for r, own in enumerate(colours) if own == c) for c in colours}
        for ranks in members.values():  # All ranks add each set, members or not.
            if ranks not in self._process_sets:
                self._process_sets[ranks] = self._hvd.add_process_set(list(ranks))
        return _ProcessSet(self._hvd, communicator, self._process_sets[members[colours[self.rank]]])

    def adasum_averaged_ranks(self, device: torch.device) -> int:
        return self.local_size if self._by_nccl(device) else 1

    def adasum_obstacle(self, device: torch.device) -> str | None:
        on_nccl = self._by_nccl(device)
        if on_nccl and not self._has_equal_hosts:
            return "Adasum on GPUs needs the same number of ranks on every host"
        count = self.size // self.adasum_averaged_ranks(device)
        if count & (count - 1):
            return f"Adasum needs 1, 2, 4, 8, ... {'hosts' if on_nccl else 'ranks'}, not {count}"
        return None

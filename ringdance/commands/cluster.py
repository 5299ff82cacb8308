"""The part of `ringdance doctor` that needs all ranks: their hosts, devices and links."""

import socket
from collections import Counter
from collections.abc import Iterator

import torch

from ringdance.bench.timing import allreduce_seconds
from ringdance.commands.finding import Finding
from ringdance.parallel import Group
from ringdance.runtime.device import take_hardware
from ringdance.runtime.failures import AgreedFailure
from ringdance.training.summary import versions
from ringdance.utils import some_of

_LARGE_BYTES = 16 * 2**20


def _allreduce(group: Group, device: torch.device) -> Iterator[Finding]:
    """Check and time an allreduce, sent in the same way as gradients are."""
    large = torch.full((_LARGE_BYTES // 4,), group.rank + 1.0, device=device)
    wait = group.start_sum_(large, "doctor.large")
    wait()
    expected = sum(range(1, group.size + 1))
    is_right = bool((large == expected).all())
    if not all(group.allgather_object(is_right)):
        remedy = "Rebuild Horovod for this MPI and NCCL: ringdance install-horovod --rebuild."
        yield Finding("allreduce", "gives wrong sums", remedy)
    latency = allreduce_seconds(group, device, size=4, repeats=20)
    yield Finding("latency", f"{latency * 1000:.2f} ms for an allreduce of one number")
    seconds = allreduce_seconds(group, device, _LARGE_BYTES, repeats=3)
    mb_per_second = _LARGE_BYTES / seconds / 1e6
    size_mib = _LARGE_BYTES // 2**20
    way = "by NCCL" if group.sums_by_nccl(device) else "through the host"
    state = f"{mb_per_second:,.0f} MB/s of gradients, in an allreduce of {size_mib} MiB {way}"
    yield Finding("bandwidth", state)


def cluster_findings(group: Group, share_gpu: bool = False) -> Iterator[Finding]:
    """Check the ranks' hosts, versions, devices and allreduce, and yield each finding.

    All ranks must call it and iterate to the end, because it contains collectives.
    """
    hosts = Counter(group.hosts())
    layout = some_of([f"{count} on {host}" for host, count in hosts.items()], 8)
    yield Finding("ranks", f"{group.size} ({group.description}): {layout}")
    installed = group.allgather_object((socket.gethostname(), versions()))
    _, on_rank_0 = installed[0]
    others = sorted({host for host, own in installed if own != on_rank_0})
    if others:
        remedy = "Run `ringdance doctor` there alone to see them, and install the same on all."
        yield Finding("versions", f"differ from rank 0's on {some_of(others)}", remedy)
    try:
        device = take_hardware("auto", group, share_gpu=share_gpu)
    except AgreedFailure as failure:
        yield Finding("rank devices", *str(failure).split("\n", 1))
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    kinds = Counter(group.allgather_object(f"{name} with {torch.get_num_threads()} thread(s)"))
    yield Finding("rank devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    yield from _allreduce(group, device)

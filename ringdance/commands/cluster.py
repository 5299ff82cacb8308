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
    """By the route that gradients take."""
    large = torch.full((_LARGE_BYTES // 4,), group.rank + 1.0, device=device)
    group.start_sum_(large, "doctor.large")()
    if not all(group.allgather_object(bool((large == sum(range(group.size + 1))).all()))):
        remedy = "Rebuild Horovod for this MPI and NCCL: ringdance install-horovod --rebuild."
        yield Finding("allreduce", "gives wrong sums", remedy)
    latency = allreduce_seconds(group, device, 4, 20)
    yield Finding("latency", f"{latency * 1000:.2f} ms for an allreduce of one number")
    seconds = allreduce_seconds(group, device, _LARGE_BYTES, 3)
    rate, size = _LARGE_BYTES / seconds / 1e6, _LARGE_BYTES // 2**20
    way = "by NCCL" if group.sums_by_nccl(device) else "through the host"
    state = f"{rate:,.0f} MB/s of gradients, in an allreduce of {size} MiB {way}"
    yield Finding("bandwidth", state)


def cluster_findings(group: Group, share_gpu: bool = False) -> Iterator[Finding]:
    """All ranks must take them all."""
    hosts = Counter(group.hosts())
    layout = some_of([f"{count} on {host}" for host, count in hosts.items()], 8)
    yield Finding("ranks", f"{group.size} ({group.description}): {layout}")
    installed = group.allgather_object((socket.gethostname(), versions()))
    if others := sorted({host for host, own in installed if own != installed[0][1]}):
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

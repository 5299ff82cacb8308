"""Clocks that wait for the device, and the time of a bare allreduce."""

import statistics
import time
from collections.abc import Callable

import torch

from ringdance.parallel import Group


def clock(device: torch.device) -> float:
    """Wait for the device to finish its queued work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def allreduce_seconds(group: Group, device: torch.device, size: int, repeats: int) -> float:
    """Time an allreduce of `size` bytes, sent as gradients are. All ranks must call it.

    The result is the median of `repeats` timings on the slowest rank.
    """
    message = torch.zeros(size // 4, device=device)  # A float32 has 4 bytes.

    def allreduce() -> None:
        wait = group.start_sum_(message, f"probe.{size}")
        wait()

    return _median(group, device, allreduce, repeats)


def wire_seconds(group: Group, repeats: int) -> float:
    """Time a blocking sum of one number on the host. All ranks must call it.

    Unlike the allreduce of gradients, it does not wait for Horovod's cycle.
    """
    number = torch.zeros(1)
    return _median(group, number.device, lambda: group.sum_(number), repeats)


def _median(group: Group, device: torch.device, work: Callable[[], object], repeats: int) -> float:
    durations = []
    for _ in range(1 + repeats):  # The first one opens the connections, and is not counted.
        began = clock(device)
        work()
        durations.append(clock(device) - began)
    return max(group.allgather_object(statistics.median(durations[1:])))

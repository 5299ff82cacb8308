"""Clocks that wait for the device, and the time of a bare allreduce."""

import statistics
import time
from collections.abc import Callable

import torch

from ringdance.parallel import Group


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def allreduce_seconds(group: Group, device: torch.device, size: int, repeats: int) -> float:
    """The slowest rank's median for `size` bytes, by the route that gradients take."""
    message = torch.zeros(size // 4, device=device)
    return _median(group, device, lambda: group.start_sum_(message, f"probe.{size}")(), repeats)


def wire_seconds(group: Group, repeats: int) -> float:
    """For a blocking sum of one number on the host, which does not wait for Horovod's cycle."""
    number = torch.zeros(1)
    return _median(group, number.device, lambda: group.sum_(number), repeats)


def _median(group: Group, device: torch.device, work: Callable[[], object], repeats: int) -> float:
    durations = []
    for _ in range(1 + repeats):  # The first turn opens the connections.
        began = clock(device)
        work()
        durations.append(clock(device) - began)
    return max(group.allgather_object(statistics.median(durations[1:])))

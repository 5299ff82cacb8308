"""Clocks that wait for the device, and the time of a bare allreduce."""

import statistics
import time

import torch

from parallel import Group


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def allreduce_seconds(group: Group, device: torch.device, size: int, repeats: int) -> float:
    """The slowest rank's median for `size` bytes, by the route that gradients take."""
    message, durations = torch.zeros(size // 4, device=device), []
    for _ in range(1 + repeats):  # The first turn opens the connections.
        began = clock(device)
        group.start_sum_(message, f"probe.{size}")()
        durations.append(clock(device) - began)
    return max(group.allgather_object(statistics.median(durations[1:])))

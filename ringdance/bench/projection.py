"""A model of a step's time on more ranks than were measured. Its results are projections.

An allreduce of B bytes on n ranks takes 2 log2(n) latencies, and sends 2 (n - 1) / n times B.
Buckets leave during backward, which is two thirds of the computation; the last cannot overlap.
A fixed delay, such as Horovod's cycle, is paid once in a step: the buckets wait for it together.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RANKS = (8, 16, 32, 64, 128, 256, 512)
_BACKWARD_SHARE = 2 / 3


class Link(NamedTuple):
    """Models the network between ranks by a latency, a bandwidth and a fixed delay per step."""

    latency_seconds: float
    bytes_per_second: float
    delay_seconds: float = 0

    def allreduce_seconds(self, size: float, ranks: int) -> float:
        """Estimate the time of an allreduce of `size` bytes, without the fixed delay."""
        hops, traffic = _hops_and_traffic(ranks)
        return hops * self.latency_seconds + traffic * size / self.bytes_per_second


def _hops_and_traffic(ranks: int) -> tuple[float, float]:
    """Return how many latencies an allreduce takes, and how many times it sends its message."""
    return 2 * math.ceil(math.log2(ranks)), 2 * (ranks - 1) / ranks


def fit_link(timings: Sequence[Sequence[float]], wire_seconds: float, ranks: int) -> Link | None:
    """Fit a `Link` to `timings`, pairs of bytes and seconds, by their relative error.

    `wire_seconds` is the part of the smallest allreduce that grows with the ranks. The result is
    None if the time does not grow with the size.
    """
    sizes, seconds = np.array(timings, float).T
    slope, intercept = np.polyfit(sizes, seconds, 1, w=1 / seconds)
    if not slope > 0:
        return None
    hops, traffic = _hops_and_traffic(ranks)
    return Link(
        latency_seconds=wire_seconds / hops,
        bytes_per_second=traffic / float(slope),
        delay_seconds=max(0.0, float(intercept) - wire_seconds),
    )


def project(
    link: Link,
    compute_seconds: float,
    gradient_bytes: int,
    bucket_bytes: float = 8 * 2**20,
    data_seconds: float = 0,
    ranks: Sequence[int] = RANKS,
) -> list[dict[str, float]]:
    """Estimate the time of a step and the scaling efficiency for each number of `ranks`.

    It assumes plain allreduce, and the same batch size on each rank as was measured.
    """
    buckets = math.ceil(gradient_bytes / bucket_bytes)
    alone_seconds = compute_seconds + data_seconds
    overlapped_seconds = _BACKWARD_SHARE * compute_seconds * (buckets - 1) / buckets
    rows = []
    for count in ranks:
        bucket_seconds = link.allreduce_seconds(gradient_bytes / buckets, count)
        waiting_seconds = max(bucket_seconds, buckets * bucket_seconds - overlapped_seconds)
        step_seconds = alone_seconds + link.delay_seconds + waiting_seconds
        efficiency = alone_seconds / step_seconds
        rows.append({"ranks": count, "step_seconds": step_seconds, "efficiency": efficiency})
    return rows

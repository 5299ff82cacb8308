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
    latency_seconds: float
    bytes_per_second: float
    delay_seconds: float = 0

    def allreduce_seconds(self, size: float, ranks: int) -> float:
        hops, traffic = _hops_and_traffic(ranks)
        return hops * self.latency_seconds + traffic * size / self.bytes_per_second


def _hops_and_traffic(ranks: int) -> tuple[float, float]:
    return 2 * math.ceil(math.log2(ranks)), 2 * (ranks - 1) / ranks


def fit_link(timings: Sequence[Sequence[float]], wire_seconds: float, ranks: int) -> Link | None:
    """To pairs of bytes and seconds, by relative error. None if they do not grow together.

    `wire_seconds` is the part of the smallest allreduce that grows with the ranks.
    """
    sizes, seconds = np.array(timings, float).T
    slope, intercept = np.polyfit(sizes, seconds, 1, w=1 / seconds)
    hops, traffic = _hops_and_traffic(ranks)
    delay = max(0.0, float(intercept) - wire_seconds)
    return Link(wire_seconds / hops, traffic / float(slope), delay) if slope > 0 else None


def project(
    link: Link,
    compute_seconds: float,
    gradient_bytes: int,
    bucket_bytes: float = 8 * 2**20,
    data_seconds: float = 0,
) -> list[dict[str, float]]:
    """For plain allreduce, with the same batch on each rank."""
    buckets, alone = math.ceil(gradient_bytes / bucket_bytes), compute_seconds + data_seconds
    rows = []
    for ranks in RANKS:
        one = link.allreduce_seconds(gradient_bytes / buckets, ranks)
        hidden = _BACKWARD_SHARE * compute_seconds * (buckets - 1) / buckets
        step = alone + link.delay_seconds + max(one, buckets * one - hidden)
        rows.append({"ranks": ranks, "step_seconds": step, "efficiency": alone / step})
    return rows

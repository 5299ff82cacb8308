"""Flat buffers that hold the gradients of several parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Bucket:
    """One contiguous tensor, and a view of it for each parameter, with that one's strides."""

    def __init__(self, name: str, parameters: Sequence[Tensor]) -> None:
        self.name = name
        self.parameters = list(parameters)
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self.views = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter).stride())
            for piece, parameter in zip(self.flat.split(sizes), parameters, strict=True)
        ]


def make_buckets(parameters: Sequence[Tensor], bucket_bytes: int) -> list[Bucket]:
    """Cut `parameters` into runs of one type and device, each closed once it has `bucket_bytes`.

    The cuts depend on the shapes alone, so that sums round alike in every run. Buckets come
    last layer first, as backward fills them.
    """
    runs: list[list[Tensor]] = []
    filled_bytes = 0
    for parameter in reversed(parameters):
        first = runs[-1][0] if runs else None
        alike = first is not None and (first.dtype, first.device) == (
            parameter.dtype,
            parameter.device,
        )
        if not alike or filled_bytes >= bucket_bytes:
            runs.append([])
            filled_bytes = 0
        runs[-1].append(parameter)
        filled_bytes += parameter.nbytes
    return [Bucket(f"bucket.{index}", run) for index, run in enumerate(runs)]

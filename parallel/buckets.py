"""Flat buffers for several parameters' gradients or weights, and optimizer steps by bucket."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class Bucket:
    """One contiguous tensor, and a view of it for each parameter, with that one's strides.

    Zeros at its end make its length a multiple of `parts`.
    """

    def __init__(self, name: str, parameters: Sequence[Tensor], parts: int = 1) -> None:
        self.name = name
        self.parameters = list(parameters)
        self.sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(self.sizes) + -sum(self.sizes) % parts)
        self.views = self.views_of(self.flat)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        pieces = flat[: sum(self.sizes)].split(self.sizes)
        return [
            piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for piece, p in zip(pieces, self.parameters, strict=True)
        ]


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a tensor without gaps. `view(-1)` refuses one that is channels-last."""
    return tensor.as_strided((tensor.numel(),), (1,))


def step_parameters(
    optimizers: Iterable[torch.optim.Optimizer], parameters: Iterable[Tensor]
) -> None:
    """One step of the `optimizers` on these parameters alone."""
    chosen = set(parameters)
    for optimizer in optimizers:
        members = [group["params"] for group in optimizer.param_groups]
        try:
            for group in optimizer.param_groups:
                group["params"] = [
                    parameter for parameter in group["params"] if parameter in chosen
                ]
            if any(group["params"] for group in optimizer.param_groups):
                optimizer.step()
        finally:
            for group, all_of_them in zip(optimizer.param_groups, members, strict=True):
                group["params"] = all_of_them


def make_buckets(parameters: Sequence[Tensor], bucket_bytes: int, parts: int = 1) -> list[Bucket]:
    """Return a bucket for each of the `runs_of` these parameters."""
    runs = runs_of(parameters, bucket_bytes)
    return [Bucket(f"bucket.{index}", run, parts) for index, run in enumerate(runs)]


def runs_of(parameters: Sequence[Tensor], bucket_bytes: int) -> list[list[Tensor]]:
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
    return runs

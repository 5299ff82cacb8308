"""PowerSGD (Vogels et al. 2019): gradients travel as two thin factors, and the rest is kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .buckets import in_memory_order
from .group import Group, mean_over_ranks

# A matrix whose factors are not at least so many times smaller travels whole.
_LEAST_RATIO = 2


@dataclass
class _Compressed:
    """`residual` is laid out as its parameter. `right` (columns x rank) starts the next search."""

    parameter: Tensor
    residual: Tensor
    first_right: Tensor
    right: Tensor


class _Estimate(NamedTuple):
    """Of the ranks' mean `target`: `left` @ `right`.T, where `right` is the mean `own_right`."""

    target: Tensor
    left: Tensor
    own_right: Tensor
    right: Tensor


class PowerSgd:
    """Replaces each rank's gradients by one estimate of their mean, whose matrices have `rank`.

        powersgd = PowerSgd(model.named_parameters(), group, rank=4)
        loss.backward()
        if math.isfinite(powersgd.reduce()):
            powersgd.accept()
            optimizer.step()

    What the estimate lacks is added to the next gradient, so nothing is lost for good.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, Tensor]], group: Group, rank: int = 4, seed: int = 0
    ) -> None:
        if rank < 1:
            raise ValueError(f"the rank must be 1 or more, not {rank}")
        self._group = group
        self._whole: list[Tensor] = []
        self._compressed: dict[str, _Compressed] = {}
        self._estimates: list[_Estimate] = []
        draws = torch.Generator().manual_seed(seed)
        for name, parameter in parameters:
            if not parameter.requires_grad:
                continue
            rows, columns = parameter.shape[:1].numel(), parameter.shape[1:].numel()
            if rank * (rows + columns) * _LEAST_RATIO > rows * columns:
                self._whole.append(parameter)
                continue
            residual = torch.zeros_like(parameter, dtype=_wide_type(parameter))
            right = torch.randn(columns, rank, generator=draws).to(residual) / columns**0.5
            self._compressed[name] = _Compressed(parameter, residual, right, right)

    @torch.no_grad()
    def reduce(self, scale: float = 1.0) -> float:
        """Returns the norm of the estimate. The gradients are `scale` times too large.

        It changes no state, so a step whose norm is not finite can simply be dropped. All ranks
        get the same norm. Until `accept`, the gradients hold nothing of use.
        """
        layers = list(self._compressed.values())
        targets = [self._with_residual(layer, scale) for layer in layers]
        products = [target @ layer.right for target, layer in zip(targets, layers, strict=True)]
        own_whole = [_gradient(parameter) / scale for parameter in self._whole]
        means = self._mean([*products, *own_whole])
        products, whole = means[: len(layers)], means[len(layers) :]
        # Householder's QR gives an orthonormal basis even for a gradient of zero.
        lefts = [torch.linalg.qr(product.nan_to_num()).Q for product in products]
        own_rights = [(left.T @ target).T for left, target in zip(lefts, targets, strict=True)]
        rights = self._mean(own_rights)
        for parameter, mean in zip(self._whole, whole, strict=True):
            _gradient(parameter).copy_(mean)
        self._estimates = list(map(_Estimate, targets, lefts, own_rights, rights))
        return torch.nn.utils.get_total_norm([*rights, *whole]).item()

    @torch.no_grad()
    def accept(self) -> None:
        """Keep what the estimate lacks, and put the estimate into each `.grad`."""
        for layer, estimate in zip(self._compressed.values(), self._estimates, strict=True):
            target, left, own_right, right = estimate
            # By this rank's own factor, so the residual holds no differences between the ranks
            # that the factors have already averaged away.
            torch.addmm(target, left, own_right.T, alpha=-1, out=_matrix(layer.residual))
            torch.mm(left, right.T, out=target)
            _matrix(_gradient(layer.parameter)).copy_(target)  # Nothing to do, unless it is half.
            # A column of zeros would search in vain for ever.
            lengths = right.norm(dim=0)
            layer.right = torch.where(lengths > 0, right / lengths, layer.first_right).contiguous()
        self._estimates = []

    def _with_residual(self, layer: _Compressed, scale: float) -> Tensor:
        gradient = _matrix(_gradient(layer.parameter)).to(layer.residual.dtype)
        return torch.add(_matrix(layer.residual), gradient, alpha=1 / scale, out=gradient)

    def _mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not tensors:
            return []
        flat = torch.cat([tensor.reshape(-1).to(_wide_type(tensor)) for tensor in tensors])
        means = self._group.sum_(flat).div_(self._group.size).split([t.numel() for t in tensors])
        return [
            mean.view(t.shape).to(_wide_type(t)) for mean, t in zip(means, tensors, strict=True)
        ]

    def state_dict(self, pooled: bool = False) -> dict[str, dict[str, Tensor]]:
        """This rank's. Only the residuals' mean acts, so the `pooled` state serves any ranks.

        All ranks must ask for that one.
        """
        state = {}
        for name, layer in self._compressed.items():
            residual = (
                mean_over_ranks(self._group, [layer.residual])[0] if pooled else layer.residual
            )
            state[name] = {"residual": residual, "right": layer.right}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It may be of another rank of the factors."""
        for name in state.keys() & self._compressed.keys():
            layer, right = self._compressed[name], state[name]["right"]
            layer.residual.copy_(state[name]["residual"])
            rank = layer.first_right.shape[1]
            kept = right[:, :rank].to(layer.residual)
            layer.right = torch.cat([kept, layer.first_right[:, kept.shape[1] :]], dim=1)


def _wide_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _matrix(tensor: Tensor) -> Tensor:
    return in_memory_order(tensor).view(len(tensor), -1)


def _gradient(parameter: Tensor) -> Tensor:
    """Laid out as its parameter. One that this rank did not use may have been used by another."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.squeeze().stride() != parameter.squeeze().stride():
        parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    return parameter.grad

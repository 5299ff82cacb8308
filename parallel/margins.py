"""Classifiers on cosines, and the margins of ArcFace and CosFace. See docs/embeddings.md."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SHORTEST_LENGTH = 1e-12


def inverse_lengths(lengths: Tensor) -> Tensor:
    """Return the factors that give vectors of these `lengths` the length 1.

    A zero vector gets the factor 1. Its cosines are then 0, and its gradient has a usual size.
    """
    return lengths.masked_fill(lengths < _SHORTEST_LENGTH, 1).reciprocal()


def unit_rows(rows: Tensor) -> Tensor:
    """Scale each of the `rows` (N x D) to the length 1, in at least float32."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return rows * inverse_lengths(torch.linalg.vector_norm(rows, dim=1, keepdim=True))


@dataclass(frozen=True)
class Margin(ABC):
    """Logits are cosines times `scale`. In training, the true class's is lowered by `size`."""

    size: float
    scale: float = 64.0

    def __post_init__(self) -> None:
        if not (0 <= self.size <= 1 and 0 < self.scale < math.inf):
            raise ValueError(f"a margin's size is from 0 to 1 and its scale above 0, unlike {self}")

    @abstractmethod
    def lower(self, logits: Tensor) -> Tensor:
        """Return what the `logits` of true classes become, element by element."""

    def slope(self, logits: Tensor) -> Tensor:
        """Return the derivative of `lower` at each of the `logits`."""
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            return torch.autograd.grad(self.lower(logits).sum(), logits)[0]

    def apply(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return `logits` (N x C) with the margin on the classes `labels` (N), for a loss."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        places = labels[:, None]
        return logits.scatter(1, places, self.lower(logits.gather(1, places)))


@dataclass(frozen=True)
class CosFace(Margin):
    """Subtracts `size` from the true class's cosine (Wang et al., 2018)."""

    size: float = 0.35

    def lower(self, logits: Tensor) -> Tensor:
        return logits - self.scale * self.size


@dataclass(frozen=True)
class ArcFace(Margin):
    """Adds `size` radians to the angle to the true class (Deng et al., 2019)."""

    size: float = 0.5

    def lower(self, logits: Tensor) -> Tensor:
        cosines = logits / self.scale
        # At a cosine of 1, or beyond it by rounding, the root would have no finite slope.
        sines = (1 - cosines.square()).clamp(min=torch.finfo(cosines.dtype).eps).sqrt()
        turned = cosines * math.cos(self.size) - sines * math.sin(self.size)
        # Past half a turn the cosine rises again, which would reward a worse angle.
        shifted = cosines - self.size * math.sin(self.size)
        return self.scale * torch.where(cosines >= -math.cos(self.size), turned, shifted)


MARGINS: dict[str, type[ArcFace | CosFace]] = {"arcface": ArcFace, "cosface": CosFace}


class CosineLinear(nn.Linear):
    """A classifier whose logits are `margin.scale` times the cosines of features and rows.

    The margin needs the labels, so it belongs to the loss: `layer.margin.apply(logits, labels)`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        margin: Margin,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, False, device, dtype)
        self.margin = margin

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.margin}"

    def forward(self, input: Tensor) -> Tensor:
        return cosine_logits(input, self.weight, self.margin.scale)


def cosine_logits(features: Tensor, weight: Tensor, scale: float) -> Tensor:
    """Return `scale` times the cosines (N x C) of `features` (N x D) and `weight` (C x D)."""
    # Dividing the logits spares a normalised copy of the weight.
    factors = inverse_lengths(torch.linalg.vector_norm(weight, dim=1))
    return F.linear(unit_rows(features) * scale, weight) * factors

"""The three large products of a sharded classifier's step, by torch's own operations.

Shapes: n rows of the weight, d features and B samples.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd


class Factors(NamedTuple):
    """Some rows' gradient: `left` (n x B) @ `right` (B x d), less `radial` (n) times each row.

    Without `right`, `left` is the product itself.
    """

    left: Tensor
    right: Tensor | None = None
    radial: Tensor | None = None

    def multiplied(self, weight: Tensor) -> Tensor:
        """Return the gradient of these rows of `weight`, in its type."""
        gradient = (self.left if self.right is None else self.left @ self.right).to(weight.dtype)
        if self.radial is not None:
            gradient.addcmul_(weight, self.radial[:, None], value=-1)
        return gradient


class HeadProducts:
    """Computes on any device and in any type. A subclass may be faster on some."""

    def logits(self, weight: Tensor, inputs: Tensor, out: Tensor, squares: Tensor | None) -> None:
        """Set `out` (n x B) to `weight` @ `inputs` (d x B), computed in the type of `inputs`.

        `squares` (n) get the squared lengths of the rows.
        """
        if inputs.dtype == out.dtype:
            torch.mm(weight.to(inputs.dtype), inputs, out=out)
        else:
            out.copy_(weight.to(inputs.dtype) @ inputs)
        if squares is not None:
            torch.linalg.vector_norm(weight, dim=1, dtype=squares.dtype, out=squares).square_()

    def of_inputs(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """Return the inputs' gradient (B x d), from the logits' (n x B) and in its type."""
        return gradient.T @ weight.to(gradient.dtype)

    def sgd_step(
        self, weight: Tensor, buffer: Tensor | None, gradient: Factors, group: Mapping[str, Any]
    ) -> None:
        """Update `weight` and its momentum `buffer` as an SGD with this parameter `group` would."""
        settings = {name: group[name] for name in ("lr", "weight_decay", "momentum", "nesterov")}
        buffers: list[Tensor | None] = [] if buffer is None else [buffer]
        gradients = [gradient.multiplied(weight)]
        sgd([weight], gradients, buffers, fused=True, dampening=0, maximize=False, **settings)

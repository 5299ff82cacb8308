"""A classifier whose weight is cut across ranks. docs/sharded-classifier.md shows its use."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import head_step
from .group import Group
from .head_layout import HeadLayout
from .head_pass import HeadPass, Shard, Targets, differentiable
from .head_products import HeadProducts
from .margins import Margin, unit_rows

Draw = Callable[[range], Tensor]
"""Gives these global rows, with the bias as a last column."""

_DRAWN_ROWS = 1024


class Scored(NamedTuple):
    """For this rank's N samples: `losses` (N), the `best` classes (N x k) and their `logits`."""

    losses: Tensor
    best: Tensor
    logits: Tensor


class ShardedLinear(nn.Module):
    """An `nn.Linear` of which each rank holds one of `shards` parts (default: one for each rank).

    `dim` 1 or -1 cuts the classes, and 0 the input features. The parameters never get a `.grad`:
    backward keeps the gradient's two factors, and `step` applies them. Logits of up to
    `budget_bytes` are kept for that, and larger ones computed again in chunks. With a `seed` of
    None the weights are left unset. All ranks of `group` construct it and call each method.

    With a `margin`, it is a `CosineLinear` and has no bias. Its losses then include the margin,
    except in evaluation mode.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: Group,
        *,
        bias: bool = True,
        margin: Margin | None = None,
        dim: int = -1,
        shards: int | None = None,
        budget_bytes: int = 256 * 2**20,
        seed: int | None = 0,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dim not in (-1, 0, 1):
            raise ValueError(f"dim is 0 for input features, and 1 or -1 for classes, not {dim}")
        self.in_features, self.out_features = in_features, out_features
        count = group.size if shards is None else shards
        self.layout = HeadLayout.split(group, out_features, in_features, dim != 0, count)
        self.budget_bytes, self.margin = budget_bytes, margin
        self.products = HeadProducts()
        shape = len(self.layout.rows), len(self.layout.columns)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(shape[0])) if bias and not margin else None
        self._passes: list[HeadPass] = []
        self._sampled: Tensor | None = None
        if seed is not None:
            self.fill(lambda rows: _uniform_rows(rows, in_features, seed))

    def extra_repr(self) -> str:
        return f"rows={self.layout.rows}, columns={self.layout.columns}"

    @torch.no_grad()
    def fill(self, draw: Draw) -> None:
        """`draw` is asked for blocks of 1,024 rows, the same on any number of shards."""
        own, columns = self.layout.rows, self.layout.columns
        for first in range(own.start - own.start % _DRAWN_ROWS, own.stop, _DRAWN_ROWS):
            drawn = draw(range(first, min(first + _DRAWN_ROWS, self.out_features)))
            drawn = drawn[max(0, own.start - first) : own.stop - first]
            rows = slice(start := max(0, first - own.start), start + len(drawn))
            self.weight[rows] = drawn[:, columns.start : columns.stop]
            if self.bias is not None:
                self.bias[rows] = drawn[:, -1]

    def forward(self, features: Tensor) -> "ShardedLogits":
        if features.shape[1:] != (self.in_features,):
            raise TypeError(f"features of shape {[*features.shape]} are not N x {self.in_features}")
        if self.margin:
            features = unit_rows(features) * self.margin.scale
        return ShardedLogits(self, features)

    def sample_classes(self, labels: Tensor, rate: float, seed: int) -> None:
        """Until the next step, train on the classes of all ranks' `labels` and on random others.

        Each shard takes `rate` of its classes, or all its labelled ones if those are more. Only
        their rows are updated. `seed` is the same on all ranks, and new in each step.
        """
        if self._passes or not 0 < rate <= 1:
            raise ValueError("classes are sampled before a step's first pass, at a rate in (0, 1]")
        own, device = self.layout.rows, self.weight.device
        gathered = self.layout.world.allgather_object(labels.cpu().numpy())
        labelled = torch.cat([torch.tensor(part).reshape(-1) for part in gathered]).unique()
        labelled = labelled[(labelled >= own.start) & (labelled < own.stop)] - own.start
        generator = torch.Generator(device).manual_seed(hash((seed, own.start)))
        priority = torch.rand(len(own), generator=generator, device=device)
        priority[labelled.to(device)] = 2
        count = max(1, len(labelled), int(rate * len(own)))
        self._sampled = priority.topk(count, sorted=False).indices.sort().values

    def _shard(self, sampled: Tensor | None) -> Shard:
        bias = None if self.bias is None else self.bias.detach()
        weight, on_cosines = self.weight.detach(), self.margin is not None
        return Shard(
            self.layout, weight, bias, sampled, self.budget_bytes, on_cosines, self.products
        )

    def score(self, features: Tensor, targets: Targets, label_smoothing: float, k: int) -> Scored:
        """As `ShardedLogits.score`, for the `features` that those logits hold."""
        trains = torch.is_grad_enabled()
        shard = self._shard(self._sampled if trains else None)
        room = self.budget_bytes - sum(earlier.kept_bytes for earlier in self._passes)
        margin = self.margin if self.training else None
        one_pass = HeadPass(
            shard, features, targets, label_smoothing, room if trains else 0, margin
        )
        losses, logits, best = one_pass.forward(k)
        if trains:
            losses = differentiable(losses, features, self.weight, one_pass, self._passes.append)
        return Scored(losses, best, logits)

    def gradient_norm(self, exact: bool = True) -> float:
        """Of the whole layer's gradient, summed over all ranks' losses. The same on all ranks.

        If not `exact`, a cheap figure that is finite if and only if the gradient is.
        """
        return head_step.gradient_norm(self._shard(self._sampled), self._passes, exact)

    def step(self, optimizer: torch.optim.Optimizer, scale: float | None = None) -> None:
        """Update the weights as `optimizer` would, in its state, and forget the gradient.

        It is an SGD, Adam or AdamW that has this layer's parameters. The gradient is the sum over
        the ranks times `scale`, by default their average, as in Horovod and DDP.
        """
        scale = 1 / self.layout.world.size if scale is None else scale
        parameters = list(self.parameters())
        head_step.step(self._shard(self._sampled), self._passes, parameters, optimizer, scale)
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradient and the sampled classes, as for a step that is skipped."""
        self._passes.clear()
        self._sampled = None


class ShardedLogits:
    """Stands for logits that no rank holds. It is no tensor, so nothing mistakes a shard for all.

    Every rank calls each method, with any number of samples, or none.
    """

    def __init__(self, head: ShardedLinear, features: Tensor) -> None:
        self.head, self.features = head, features

    def score(self, targets: Targets, label_smoothing: float = 0.0, k: int = 1) -> Scored:
        """The losses of `F.cross_entropy(reduction="none")` and the best `k` classes, in one pass.

        `targets` are labels (N), probabilities (N x C), or pairs of labels and their shares. A
        margin takes only labels, and changes only the losses.
        """
        return self.head.score(self.features, targets, label_smoothing, k)

    def cross_entropy(self, targets: Targets, label_smoothing: float = 0.0) -> Tensor:
        """The mean over this rank's samples, and 0 if it has none."""
        return self.score(targets, label_smoothing).losses.sum() / max(1, len(self.features))

    @torch.no_grad()
    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The highest logits and their classes (N x k)."""
        scored = self.score(torch.zeros(len(self.features), dtype=torch.int64), k=k)
        return scored.logits, scored.best


def _uniform_rows(rows: range, in_features: int, seed: int) -> Tensor:
    generator, bound = torch.Generator().manual_seed(hash((seed, rows.start))), in_features**-0.5
    return torch.empty(len(rows), in_features + 1).uniform_(-bound, bound, generator=generator)

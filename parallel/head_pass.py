"""One forward and backward pass of a sharded classifier, a block of classes at a time.

Shapes: B samples of all shards' ranks, K target classes for each, n classes in a block, and d
features in this shard. Logits are n x B, so that a block of classes is contiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .head_layout import HeadLayout
from .head_products import HeadProducts
from .margins import Margin, inverse_lengths

Targets = Tensor | Sequence[tuple[Tensor, float | Tensor]]

# Larger blocks are no faster. A GPU needs them to hide the launches.
_BLOCK_BYTES = {"cpu": 32 * 2**20, "cuda": 512 * 2**20}
_GROUP_ROWS = 256


@dataclass(frozen=True)
class Shard:
    """This rank's weights. If some rows are `sampled`, a block is a range of those.

    With `unit_rows`, each row counts as if it had the length 1.
    """

    layout: HeadLayout
    weight: Tensor
    bias: Tensor | None
    sampled: Tensor | None
    budget_bytes: int
    unit_rows: bool = False
    products: HeadProducts = field(default_factory=HeadProducts)

    def __len__(self) -> int:
        return len(self.weight if self.sampled is None else self.sampled)

    def rows(self, block: slice) -> slice | Tensor:
        return block if self.sampled is None else self.sampled[block]

    def blocks(self, sample_count: int) -> list[slice]:
        """The same on all ranks that hold these classes, since a block may end in a collective."""
        room = min(
            self.budget_bytes, _BLOCK_BYTES.get(self.weight.device.type, _BLOCK_BYTES["cpu"])
        )
        step = max(1, room // (self.weight.itemsize * max(sample_count, self.layout.features)))
        return [slice(at, min(at + step, len(self))) for at in range(0, len(self), step)]


class _Announcement(NamedTuple):
    """A rank's target `classes` and their `shares` (K x its samples)."""

    classes: np.ndarray
    shares: np.ndarray
    samples: int
    wants_gradient: bool

    def check(self, rank: int, class_count: int) -> None:
        if self.classes.shape[1:] != (self.samples,) or self.classes.dtype.kind not in "iu":
            raise ValueError(f"rank {rank} has {self.samples} samples, but not a label for each")
        if len(wrong := self.classes[(self.classes < 0) | (self.classes >= class_count)]):
            raise ValueError(
                f"rank {rank} has the label {wrong[0]}, and the classes are 0 to {class_count - 1}"
            )


def _as_pairs(targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(targets, Tensor) and targets.ndim == 2:
        shares = targets.detach().cpu().double().numpy().T
        return np.broadcast_to(np.arange(len(shares))[:, None], shares.shape), shares
    pairs = [(targets, 1.0)] if isinstance(targets, Tensor) else targets
    classes = torch.stack([labels for labels, _ in pairs]).cpu().numpy()
    each = (torch.as_tensor(share, dtype=torch.float64, device="cpu") for _, share in pairs)
    return classes, np.stack([np.broadcast_to(share.numpy(), classes.shape[1:]) for share in each])


def _side_by_side(parts: list[np.ndarray]) -> Tensor:
    """A rank with fewer targets for each sample gets more, with the share 0."""
    most = max(map(len, parts))
    return torch.from_numpy(np.hstack([np.pad(p, ((0, most - len(p)), (0, 0))) for p in parts]))


class HeadPass:
    """After `backward`, the weight's gradient is `gradient(block) @ inputs`.

    A unit row's length changes nothing, so its gradient has no part along the row itself. For
    such rows, `radial[block]` times the row is still to be subtracted.
    """

    def __init__(
        self,
        shard: Shard,
        features: Tensor,
        targets: Targets,
        smoothing: float,
        room_bytes: int,
        margin: Margin | None = None,
    ) -> None:
        layout, device = shard.layout, shard.weight.device
        self._shard, self._smoothing, self._margin = shard, smoothing, margin
        self._dtype = torch.promote_types(shard.weight.dtype, torch.float32)
        is_mixed = torch.is_autocast_enabled(device.type) and self._dtype == torch.float32
        self.product_dtype = torch.get_autocast_dtype(device.type) if is_mixed else self._dtype
        self._exchange_targets(features, targets)
        gathered = layout.shards.allgather_rows(features.detach().to(self._dtype), self._counts)
        self.inputs = gathered[:, layout.columns.start : layout.columns.stop].contiguous()
        # A quarter faster than a transposed view.
        self._inputs_by_column = self.inputs.T.contiguous().to(self.product_dtype)
        fits = len(shard) * len(gathered) * gathered.itemsize <= room_bytes
        self._kept = gathered.new_empty(len(shard), len(gathered)) if fits else None
        self.inverse_lengths, self.radial = gathered.new_empty(2, len(shard) * shard.unit_rows)

    @property
    def kept_bytes(self) -> int:
        return 0 if self._kept is None else self._kept.nbytes

    def _exchange_targets(self, features: Tensor, targets: Targets) -> None:
        """Among all ranks, so that a mistake on one raises on all and leaves none waiting."""
        shard, layout, device = self._shard, self._shard.layout, self._shard.weight.device
        own = _Announcement(*_as_pairs(targets), len(features), features.requires_grad)
        everyone = layout.world.allgather_object(own)
        for rank, announced in enumerate(everyone):
            announced.check(rank, layout.classes)
            if self._margin and len(announced.classes) > 1:
                raise ValueError(f"rank {rank} has mixed targets, and a margin needs plain labels")
        size = layout.shards.size
        teams = [everyone[first : first + size] for first in range(0, len(everyone), size)]
        self.replica_counts = [sum(member.samples for member in team) for team in teams]
        team = teams[layout.replicas.rank]
        self._counts = [member.samples for member in team]
        self._wants_feature_gradient = any(member.wants_gradient for member in team)
        classes = _side_by_side([member.classes for member in team])
        shares = _side_by_side([member.shares for member in team])
        self._shares = shares.to(device, self._dtype) * (1 - self._smoothing)
        self._total_share = self._shares.sum(0) + self._smoothing
        self._places = classes.to(device, torch.int64) - layout.rows.start
        if shard.sampled is not None:
            places = torch.searchsorted(shard.sampled, self._places).clamp_(max=len(shard) - 1)
            is_own = (self._places >= 0) & (self._places < len(layout.rows))
            # A label that was not announced to `sample_classes` makes the loss NaN, not wrong.
            lost = is_own & (shard.sampled[places] != self._places) & (self._shares != 0)
            self._shares = self._shares.masked_fill(lost, torch.nan)
            self._places = torch.where(is_own, places, -1)

    def _logits(self, block: slice, out: Tensor | None = None) -> Tensor:
        shard, rows = self._shard, self._shard.rows(block)
        weight = shard.weight[rows]
        logits = self.inputs.new_empty(len(weight), len(self.inputs)) if out is None else out
        squares = logits.new_empty(len(weight)) if shard.unit_rows else None
        shard.products.logits(weight, self._inputs_by_column, logits, squares)
        if not shard.layout.by_class:
            shard.layout.shards.sum_(logits)
        if squares is None:
            return logits if shard.bias is None else logits.add_(shard.bias[rows, None])
        if not shard.layout.by_class:
            shard.layout.shards.sum_(squares)
        self.inverse_lengths[block] = inverse_lengths(squares.sqrt_())
        return logits.mul_(self.inverse_lengths[block, None])

    def _targets_in(self, block: slice) -> tuple[Tensor, Tensor]:
        """Rows of the block and shares (K x B). Classes outside it have the share 0."""
        places, count = self._places - block.start, block.stop - block.start
        return places.clamp(0, count - 1), self._shares.where((places >= 0) & (places < count), 0)

    def _with_margin(self, logits: Tensor, block: slice) -> Tensor:
        """A copy of the block's logits, in which those of the true classes are lowered."""
        if self._margin is None:
            return logits.clone()
        places, shares = self._targets_in(block)
        aimed = logits.gather(0, places)
        return logits.scatter(0, places, self._margin.lower(aimed).where(shares != 0, aimed))

    @torch.no_grad()
    def forward(self, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """For this rank's samples: losses, and the best `k` logits with their classes."""
        shard, layout = self._shard, self._shard.layout
        k = min(k, layout.classes)
        with torch.autocast(self.inputs.device.type, enabled=False):
            figures = _merge(
                torch.stack([self._figures(b, k) for b in shard.blocks(len(self.inputs))]), k
            )
        if layout.by_class:
            figures = _merge(
                layout.shards.allgather_rows(figures[None], [1] * layout.shards.size), k
            )
        log_sum, aimed, total, class_count = figures[:4]
        self._log_sum = log_sum.to(self._dtype)
        self._even_share = (self._smoothing / class_count).to(self._dtype)
        losses = self._total_share * log_sum - aimed - self._smoothing * total / class_count
        first = sum(self._counts[: layout.shards.rank])
        own = slice(first, first + self._counts[layout.shards.rank])
        logits, classes = figures[4:, own].T.chunk(2, dim=1)
        return losses[own].to(self._dtype), logits.to(self._dtype), classes.long()

    def _figures(self, block: slice, k: int) -> Tensor:
        """What `_merge` takes: 4 + 2k rows for each sample, in doubles, which hold any class."""
        shard = self._shard
        logits = self._logits(block, None if self._kept is None else self._kept[block])
        places, shares = self._targets_in(block)
        best, rows = _column_max(logits) if k == 1 else logits.topk(min(k, len(logits)), 0)
        rows = rows + block.start if shard.sampled is None else shard.sampled[block][rows]
        lowered = self._with_margin(logits, block)
        aimed, total = (lowered.gather(0, places) * shares).sum(0), lowered.sum(0)
        highest = _column_max(lowered)[0][0] if self._margin else best[0]
        log_sum = lowered.sub_(highest).exp_().sum(0).double().log_() + highest
        figures = log_sum.new_full((4 + 2 * k, len(self.inputs)), -torch.inf)
        figures[:3], figures[3] = torch.stack([log_sum, aimed, total]), len(logits)
        figures[4 : 4 + len(best)] = best
        figures[4 + k :], figures[4 + k : 4 + k + len(best)] = -1, rows + shard.layout.rows.start
        return figures

    @torch.no_grad()
    def backward(self, upstream: Tensor) -> Tensor | None:
        """From the gradient of this rank's losses to that of its features."""
        shard, layout = self._shard, self._shard.layout
        self._upstream = layout.shards.allgather_rows(upstream, self._counts)
        whole = self.inputs.new_zeros(len(self.inputs), layout.features)
        own = whole[:, layout.columns.start : layout.columns.stop]
        with torch.autocast(whole.device.type, enabled=False):
            for block in shard.blocks(len(whole)):
                if self._kept is not None:
                    self._to_gradient(self._kept[block], block)
                if self._wants_feature_gradient:
                    gradient = self.gradient(block).to(self.product_dtype)
                    own += shard.products.of_inputs(gradient, shard.weight[shard.rows(block)])
        if not self._wants_feature_gradient:
            return None
        return layout.shards.sum_scatter_rows(whole, self._counts)

    def gradient(self, block: slice) -> Tensor:
        """That of the block's logits (n x B). The block's weights must be as in `forward`."""
        if self._kept is not None:
            return self._kept[block]
        return self._to_gradient(self._logits(block), block)

    def _to_gradient(self, logits: Tensor, block: slice) -> Tensor:
        """Overwrite the block's `logits` with the gradient of its product with the inputs."""
        if not self._shard.unit_rows:
            return self._through_softmax(logits, block)
        gradient = self._through_softmax(self._with_margin(logits, block), block)
        if self._margin:
            places, shares = self._targets_in(block)
            slopes = self._margin.slope(logits.gather(0, places)).where(shares != 0, 1)
            gradient.scatter_(0, places, gradient.gather(0, places) * slopes)
        factors = self.inverse_lengths[block]
        self.radial[block] = logits.mul_(gradient).sum(1) * factors.square()
        return torch.mul(gradient, factors[:, None], out=logits)

    def _through_softmax(self, logits: Tensor, block: slice) -> Tensor:
        places, shares = self._targets_in(block)
        logits.sub_(self._log_sum).exp_().mul_(self._total_share * self._upstream)
        if self._smoothing:
            logits.sub_(self._even_share * self._upstream)
        return logits.scatter_add_(0, places, -shares * self._upstream)

    def bound(self) -> Tensor:
        """Finite if and only if the gradient's factors are."""
        parts = (self.inputs, self._log_sum, self._upstream, self._shares)
        return torch.stack([part.double().square().sum() for part in parts]).sum()


def _column_max(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits.max(0, keepdim=True)`, which on a CPU is slower than finding the right rows first."""
    count, width = len(logits) // _GROUP_ROWS, logits.shape[1]
    if not (count and width):
        return logits.max(0, keepdim=True)
    whole, rest = logits[: count * _GROUP_ROWS], logits[count * _GROUP_ROWS :]
    # Several rows side by side fill a CPU's vectors even in a small batch.
    of_groups = whole.view(count, -1, 16 * width).amax(1).view(count, 16, width).amax(1)
    offsets = torch.arange(_GROUP_ROWS + len(rest), device=logits.device)[:, None]
    rows = of_groups.argmax(0) * _GROUP_ROWS + offsets
    rows[_GROUP_ROWS:] = len(whole) - _GROUP_ROWS + offsets[_GROUP_ROWS:]
    best, places = logits.gather(0, rows).max(0, keepdim=True)
    return best, rows.gather(0, places)


def _merge(parts: Tensor, k: int) -> Tensor:
    """The figures of several sets of classes, in rising order, become those of their union.

    The rows are the log of the summed exponentials, the targets' logits weighted by their shares,
    the sum of the logits, the number of classes, the best k logits, and their classes.
    """
    logits, classes = parts[:, 4 : 4 + k].flatten(0, 1), parts[:, 4 + k :].flatten(0, 1)
    order = logits.argsort(dim=0, descending=True, stable=True)[:k]  # Ties go to the lower class.
    best = (logits.gather(0, order), classes.gather(0, order))
    return torch.cat([parts[:, :1].logsumexp(0), parts[:, 1:4].sum(0), *best])


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, losses: Tensor, _features: Tensor, _weight: Tensor, *rest: Any) -> Tensor:
        ctx.one_pass, ctx.on_backward = rest
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Dropped, or a loss that is kept for logging would keep the logits too.
        one_pass, ctx.one_pass = ctx.one_pass, None
        if one_pass is None:
            raise RuntimeError("a sharded classifier's loss can be differentiated only once")
        of_features = one_pass.backward(upstream[0])
        ctx.on_backward(one_pass)
        return None, of_features, None, None, None


def differentiable(
    losses: Tensor,
    features: Tensor,
    weight: Tensor,
    one_pass: HeadPass,
    on_backward: Callable[[HeadPass], None],
) -> Tensor:
    """`weight` gets no gradient here. It makes backward run even on a frozen backbone."""
    return _Losses.apply(losses, features, weight, one_pass, on_backward)

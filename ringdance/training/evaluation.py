"""Validation: every image exactly once, and one reduction of the sums."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import Group, ShardedLinear
from ringdance.data.batches import Pass
from ringdance.training.lifetime.pulse import PULSE
from ringdance.training.precision import at_least_float32
from ringdance.training.strategy import Strategy


@dataclass(frozen=True)
class Scores:
    """`top1` and `top5` in percent; `loss` is the mean cross-entropy without smoothing."""

    count: int
    correct1: int
    top1: float
    top5: float
    loss: float

    def __str__(self) -> str:
        return (
            f"val loss {self.loss:.4f}  top-1 {self.top1:.2f}% ({self.correct1}/{self.count})  "
            f"top-5 {self.top5:.2f}%"
        )


def _by_logits(model: nn.Module, batches: Iterable[Pass]) -> Iterator[tuple[Tensor, ...]]:
    """For each batch: its labels, the best class, the best five, and the losses."""
    for inputs, labels in batches:
        logits = at_least_float32(model(inputs))
        best = logits.topk(min(5, logits.shape[1])).indices
        yield labels, logits.argmax(1), best, F.cross_entropy(logits, labels, reduction="none")


def _by_shards(
    model: nn.Module, head: ShardedLinear, batches: Iterable[Pass], group: Group
) -> Iterator[tuple[Tensor, ...]]:
    """As `_by_logits`. A rank whose batches have run out still serves the others with its shard."""
    remaining, nothing = iter(batches), head.weight.new_empty(0, head.in_features)
    while any(group.allgather_object((own := next(remaining, None)) is not None)):
        output, labels = (
            (model(own.inputs), own.labels) if own else (head(nothing), nothing[:, 0].long())
        )
        scored = output.score(labels, k=5)
        yield labels, scored.best[:, 0], scored.best, scored.losses


@torch.no_grad()
def evaluate(strategy: Strategy, batches: Iterable[Pass], group: Group) -> Scores:
    sums = torch.zeros(4, dtype=torch.float64, device=strategy.device)
    with PULSE.doing("validating"), strategy.evaluation_model() as model, strategy.autocast():
        head, batches = strategy.head, PULSE.beating(batches)
        found = _by_shards(model, head, batches, group) if head else _by_logits(model, batches)
        for labels, first, best, losses in found:
            sums[0] += len(labels)
            sums[1] += (first == labels).sum()
            sums[2] += (best == labels[:, None]).sum()
            sums[3] += losses.double().sum()
        count, correct1, correct5, loss = group.sum_(sums.cpu()).tolist()
    scored = max(1, count)  # If all images are broken, the caller says so.
    top1, top5 = 100 * correct1 / scored, 100 * correct5 / scored
    return Scores(int(count), int(correct1), top1, top5, loss / scored)

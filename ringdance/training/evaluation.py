"""Validation: every image exactly once, and one reduction of the sums."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import Group, ShardedLinear, ShardedLogits
from ringdance.data.batches import Pass
from ringdance.data.tta import views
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


def _outputs(model: nn.Module, inputs: Tensor, tta: str) -> list[Tensor]:
    """The logits of the plain view, and with `tta` also their mean over all views.

    For a sharded classifier, which is linear, the features stand in for them.
    """
    outputs = [(model(view), share) for view, share in views(inputs, tta)]
    values = [
        at_least_float32(o.features if isinstance(o, ShardedLogits) else o) for o, _ in outputs
    ]
    if tta == "none":
        return values
    weighted = [value * share for value, (_, share) in zip(values, outputs, strict=True)]
    return [values[0], torch.stack(weighted).sum(0)]


def _sums(output: Tensor, labels: Tensor, head: ShardedLinear | None) -> Tensor:
    """The count, the right answers, those among the best five, and the loss."""
    if head:
        scored = head(output).score(labels, k=5)
        first, best, losses = scored.best[:, 0], scored.best, scored.losses
    else:
        first, best = output.argmax(1), output.topk(min(5, output.shape[1])).indices
        losses = F.cross_entropy(output, labels, reduction="none")
    parts = (torch.ones_like(labels), first == labels, best == labels[:, None], losses)
    return torch.stack([part.sum(dtype=torch.float64) for part in parts])


def _in_step(batches: Iterable[Pass], group: Group) -> Iterator[Pass | None]:
    """A rank whose batches have run out still serves the others with its shard."""
    remaining = iter(batches)
    while any(group.allgather_object((own := next(remaining, None)) is not None)):
        yield own


def evaluate(strategy: Strategy, batches: Iterable[Pass], group: Group) -> Scores:
    return evaluate_views(strategy, batches, group, "none")[0]


@torch.no_grad()
def evaluate_views(
    strategy: Strategy, batches: Iterable[Pass], group: Group, tta: str
) -> tuple[Scores, Scores | None]:
    """The scores without test-time augmentation, and with it unless `tta` is none."""
    sums = torch.zeros(1 + (tta != "none"), 4, dtype=torch.float64, device=strategy.device)
    with PULSE.doing("validating"), strategy.evaluation_model() as model, strategy.autocast():
        head, batches = strategy.head, PULSE.beating(batches)
        for own in _in_step(batches, group) if head else batches:
            if own:
                outputs, labels = _outputs(model, own.inputs, tta), own.labels
            elif head:
                nothing = head.weight.new_empty(0, head.in_features)
                outputs, labels = [nothing] * len(sums), nothing[:, 0].long()
            sums += torch.stack([_sums(output, labels, head) for output in outputs])
        plain, *with_views = map(_scores, group.sum_(sums.cpu()).tolist())
    return plain, with_views[0] if with_views else None


def _scores(sums: list[float]) -> Scores:
    count, correct1, correct5, loss = sums
    scored = max(1, count)  # If all images are broken, the caller says so.
    top1, top5 = 100 * correct1 / scored, 100 * correct5 / scored
    return Scores(int(count), int(correct1), top1, top5, loss / scored)

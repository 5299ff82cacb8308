"""Validation: every image exactly once, and one reduction of the sums."""

import functools
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ringdance.data.batches import MicroBatch
from ringdance.data.transforms.tta import views
from ringdance.parallel import Group, ShardedLinear, ShardedLogits
from ringdance.runs.progress import Scores
from ringdance.runtime.activities import VALIDATING, loading
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import at_least_float32
from ringdance.training.step import TrainStep


def _mean_output(model: nn.Module, inputs: Tensor, tta: str) -> Tensor:
    """The views' mean logits. For a sharded classifier, which is linear, their mean features."""
    weighted = []
    for view, share in views(inputs, tta):
        output = model(view)
        values = output.features if isinstance(output, ShardedLogits) else output
        weighted.append(at_least_float32(values) * share)
    return functools.reduce(torch.add, weighted)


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


def _in_step(batches: Iterable[MicroBatch], group: Group) -> Iterator[MicroBatch | None]:
    """A rank whose batches have run out still serves the others with its shard."""
    remaining = iter(batches)
    while any(group.allgather_object((own := next(remaining, None)) is not None)):
        yield own


@torch.no_grad()
def evaluate(
    strategy: TrainStep, batches: Iterable[MicroBatch], group: Group, tta: str = "none"
) -> Scores:
    sums = torch.zeros(4, dtype=torch.float64, device=strategy.device)
    with HEARTBEAT.doing(VALIDATING), strategy.evaluation_model() as model, strategy.autocast():
        head, batches = strategy.head, HEARTBEAT.beating(loading(batches))
        for own in _in_step(batches, group) if head else batches:
            if own:
                sums += _sums(_mean_output(model, own.inputs, tta), own.labels, head)
            elif head:
                nothing = head.weight.new_empty(0, head.in_features)
                _sums(nothing, nothing[:, 0].long(), head)
        count, correct1, correct5, loss = group.sum_(sums.cpu()).tolist()
    scored = max(1, count)  # If all images are broken, the caller says so.
    top1, top5 = 100 * correct1 / scored, 100 * correct5 / scored
    return Scores(int(count), int(correct1), top1, top5, loss / scored)


def ways_to_score(tta: str, is_final: bool = True) -> list[str]:
    """The `tta` of each pass over the validation images, the plain one first."""
    return ["none", tta] if is_final and tta != "none" else ["none"]

"""Validation: every image exactly once, and one reduction of the sums."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from parallel import Group
from ringdance.data.batches import Pass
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


@torch.no_grad()
def evaluate(strategy: Strategy, batches: Iterable[Pass], group: Group) -> Scores:
    sums = torch.zeros(4, dtype=torch.float64, device=strategy.device)
    with strategy.evaluation_model() as model, strategy.autocast():
        for inputs, labels in batches:
            logits = at_least_float32(model(inputs))
            sums[0] += len(labels)
            sums[1] += (logits.argmax(1) == labels).sum()
            sums[2] += (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).sum()
            sums[3] += F.cross_entropy(logits, labels, reduction="none").double().sum()
    count, correct1, correct5, loss = group.sum_(sums.cpu()).tolist()
    scored = max(1, count)  # If all images are broken, the caller says so.
    top1, top5 = 100 * correct1 / scored, 100 * correct5 / scored
    return Scores(int(count), int(correct1), top1, top5, loss / scored)

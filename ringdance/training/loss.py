"""The training loss of one forward pass, with the counts that are logged beside it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ringdance.data.batches import MicroBatch
from ringdance.parallel import ShardedLogits
from ringdance.runtime.precision import at_least_float32

# Beyond these, finding a shard's five best classes would slow the step for the sake of one curve.
_MOST_CLASSES_FOR_TOP5 = 50_000


def loss_and_sums(
    output: Tensor | ShardedLogits, one_pass: MicroBatch, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The loss, summed over the samples, and the `sums` of a `StepOutcome`."""
    labels, has_top5 = one_pass.labels, True
    if isinstance(output, ShardedLogits):
        has_top5 = output.head.out_features <= _MOST_CLASSES_FOR_TOP5
        scored = output.score(one_pass.targets, smoothing, k=5 if has_top5 else 1)
        loss, first, best = scored.losses.sum(), scored.best[:, 0], scored.best
    else:
        logits = at_least_float32(output)
        losses = (
            share * F.cross_entropy(logits, target, reduction="sum", label_smoothing=smoothing)
            for target, share in one_pass.targets
        )
        loss, first = functools.reduce(torch.add, losses), logits.argmax(1)
        best = logits.detach().topk(min(5, logits.shape[1])).indices
    in_top5 = best == labels[:, None] if has_top5 else loss.new_full((), torch.nan)
    parts = (loss.detach(), first == labels, torch.ones_like(labels), in_top5)
    return loss, torch.stack([part.sum(dtype=torch.float64) for part in parts])

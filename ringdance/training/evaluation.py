"""Validation: every image exactly once, and one reduction of the sums."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ringdance.data.batches import MicroBatch
from ringdance.data.transforms.tta import views
from ringdance.objectives.cross_entropy import cross_entropy
from ringdance.parallel import Group, ShardedLinear, ShardedLogits
from ringdance.runs.progress import Scores
from ringdance.runtime.activities import VALIDATING, loading
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import at_least_float32
from ringdance.training.loss import best_five, score_sums
from ringdance.training.metrics import Metric, MetricTotals
from ringdance.training.step import TrainStep


@torch.no_grad()
def evaluate(
    strategy: TrainStep,
    batches: Iterable[MicroBatch],
    group: Group,
    tta: str = "none",
    metrics: Mapping[str, Metric] | None = None,
) -> Scores:
    """Score the model of the step `strategy` on all ranks' `batches`. All ranks call it."""
    sums = torch.zeros(4, dtype=torch.float64, device=strategy.device)
    totals, head = MetricTotals(metrics or {}), strategy.head
    with HEARTBEAT.doing(VALIDATING), strategy.evaluation_model() as model:
        batches = HEARTBEAT.beating(loading(batches))
        if head:
            batches = _serving_others(batches, head, strategy, group)
        for inputs, labels in batches:
            with strategy.autocast():
                output = _mean_output(model, inputs, tta)
                sums += _sums(output, labels, head)
            totals.add(output, labels)
        loss, correct1, count, correct5 = group.sum_(sums.cpu()).tolist()
        further = totals.compute(group)
    scored = max(1, count)  # If all images are broken, the caller says so.
    top1, top5 = 100 * correct1 / scored, 100 * correct5 / scored
    return Scores(int(count), int(correct1), top1, top5, loss / scored, further)


def ways_to_score(tta: str, is_final: bool = True) -> list[str]:
    """Return the test-time augmentation of each pass over the images, the plain pass first."""
    if is_final and tta != "none":
        return ["none", tta]
    return ["none"]


def _mean_output(model: nn.Module, inputs: Tensor, tta: str) -> Tensor:
    """The views' mean logits. For a sharded classifier, which is linear, their mean features."""
    weighted = []
    for view, share in views(inputs, tta):
        output = model(view)
        if isinstance(output, ShardedLogits):
            output = output.features
        weighted.append(at_least_float32(output) * share)
    return functools.reduce(torch.add, weighted)


def _sums(output: Tensor, labels: Tensor, head: ShardedLinear | None) -> Tensor:
    if head:
        scored = head(output).score(labels, k=5)
        return score_sums(scored.losses, labels, scored.best[:, 0], scored.best)
    return score_sums(cross_entropy(output, labels), labels, output.argmax(1), best_five(output))


def _serving_others(
    batches: Iterable[MicroBatch], head: ShardedLinear, step: TrainStep, group: Group
) -> Iterator[MicroBatch]:
    """Give the same batches. When they run out, this rank's shard still serves the other ranks."""
    for batch in batches:
        group.allgather_object(True)
        yield batch
    nothing = head.weight.new_empty(0, head.in_features)
    while any(group.allgather_object(False)):
        with step.autocast():
            _sums(nothing, nothing[:, 0].long(), head)

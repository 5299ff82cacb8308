"""Validation: every image exactly once, and scores that are the same on any number of ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.config.settings import Settings
from ringdance.data.batches import MicroBatch
from ringdance.data.transforms.tta import least_sure, views
from ringdance.objectives.averages import ImageSums
from ringdance.objectives.binary_cross_entropy import binary_cross_entropy
from ringdance.objectives.cross_entropy import cross_entropy
from ringdance.objectives.design_effect import design_effect
from ringdance.objectives.ranking import MOST_RANKED_VALUES
from ringdance.objectives.scorer import MultiLabelScorer, SingleLabelScorer
from ringdance.parallel import Group, ShardedLinear, ShardedLogits
from ringdance.registry.standard_scores import RANKING_SCORES, StandardScore
from ringdance.runs.progress import Scores
from ringdance.runtime import cpu
from ringdance.runtime.activities import VALIDATING, loading
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import at_least_float32
from ringdance.training.loss import best_five, is_right, score_sums
from ringdance.training.metrics import Metrics, MetricTotals
from ringdance.training.searching import score_by_search
from ringdance.training.step import TrainStep

_USUAL_IMAGE_COUNT = 50_000  # ImageNet's, for callers that do not say how many they have.

Forward = Callable[[Tensor], Tensor]
Subjects = Callable[[], NDArray[np.int32] | None]
"""Once the batches are over, returns the group of each image in them, if the data has groups."""


def evaluate(
    strategy: TrainStep,
    batches: Iterable[MicroBatch],
    group: Group,
    tta: str = "none",
    metrics: Metrics | None = None,
    image_count: int = _USUAL_IMAGE_COUNT,
    thresholds: Sequence[float] | None = None,
    subjects: Subjects = lambda: None,
    forward: Forward | None = None,
) -> Scores:
    """Score the model of the step `strategy` on all ranks' `batches`. All ranks call it.

    `image_count` is the size of the whole split. Without `thresholds`, a multi-label model gets
    those that are best on these images. `forward` gives the logits in place of the model, or under
    --open-set the embeddings.
    """
    with HEARTBEAT.doing(VALIDATING), sparing_memory(strategy), strategy.evaluation_model():
        return score_model(
            strategy, batches, group, tta, metrics or {}, image_count, thresholds, subjects, forward
        )


@contextlib.contextmanager
def sparing_memory(step: TrainStep) -> Iterator[None]:
    """Beside a sharded classifier, memory counts for more than the speed of validation does."""
    if step.head:
        cpu.return_freed_memory()
    try:
        yield
    finally:
        if step.head:
            cpu.return_freed_memory()
            cpu.keep_freed_memory()


@torch.no_grad()
def score_model(
    step: TrainStep,
    batches: Iterable[MicroBatch],
    group: Group,
    tta: str,
    metrics: Metrics,
    image_count: int,
    thresholds: Sequence[float] | None,
    subjects: Subjects,
    forward: Forward | None = None,
) -> Scores:
    """As `evaluate`, within a context that has put the model to be scored in place."""
    settings, head = step.strategy.settings, step.head
    batches = HEARTBEAT.beating(loading(batches))
    if settings.open_set:
        return score_by_search(step, batches, group, tta, forward)
    scorer: SingleLabelScorer | MultiLabelScorer = MultiLabelScorer(thresholds)
    if not settings.multi_label:
        scorer = SingleLabelScorer(has_ranking_scores(settings, metrics, image_count))
    users = {name: part for name, part in metrics.items() if not isinstance(part, StandardScore)}
    totals = MetricTotals(users)
    sums = torch.zeros(4, dtype=torch.float64, device=step.device)
    outcomes = [sums.new_zeros(2, 0)]  # Each image's loss, and whether its answer is right.
    if head:
        batches = _serving_others(batches, head, step, group)
    for inputs, labels in batches:
        with step.autocast():
            output = _mean_output(forward or step.model, inputs, tta, settings)
            losses, answers, best = _answer(output, labels, head)
            sums += score_sums(losses, labels, answers, best)
        outcomes.append(torch.stack([losses, is_right(answers, labels).to(losses.dtype)]))
        scorer.add(output, labels, answers)
        totals.add(output, labels)

    of_images = torch.cat(outcomes, 1)
    squared_loss = of_images[0].square().sum(0, keepdim=True)
    total = ImageSums(*group.sum_(torch.cat([sums, squared_loss]).cpu()).tolist())
    if not total.images:  # If all images are broken, the caller says so.
        return Scores(0, 0, 0.0, 0.0, 0.0)
    own_subjects = subjects()
    if own_subjects is not None:
        own_subjects = own_subjects[: of_images.shape[1]]  # A stop may have cut the batches short.
        effect = design_effect(own_subjects, of_images.cpu().numpy(), group)
        total = total._replace(design_effect=effect)
    estimates = scorer.estimates(total, group)
    for name, part in metrics.items():
        if isinstance(part, StandardScore):
            estimates[name] = estimates[part.name]
    estimates |= totals.estimates(group, total.design_effect)
    scores = Scores.of_estimates(int(total.images), int(total.correct1), estimates)
    used = None if scorer.thresholds is None else tuple(scorer.thresholds)
    return replace(scores, shown=tuple(metrics), of_users=tuple(users), thresholds=used)


def has_ranking_scores(settings: Settings, metrics: Metrics, image_count: int) -> bool:
    """Return whether a split of `image_count` images gets AUC and mAP."""
    if settings.enable_model_parallel:
        return False
    is_asked = any(StandardScore(name) in metrics.values() for name in RANKING_SCORES)
    is_small = image_count * settings.num_classes <= MOST_RANKED_VALUES
    # A multi-label run keeps all logits anyway, to choose its thresholds.
    return is_small or is_asked or settings.multi_label


def ways_to_score(tta: str, is_final: bool = True) -> list[str]:
    """Return the test-time augmentation of each pass over the images, the plain pass first."""
    if is_final and tta != "none":
        return ["none", tta]
    return ["none"]


def _mean_output(model: Forward, inputs: Tensor, tta: str, settings: Settings) -> Tensor:
    """The views' mean logits. For a sharded classifier, which is linear, their mean features."""

    def output_of(view: Tensor) -> Tensor:
        output = model(view)
        return at_least_float32(output.features if isinstance(output, ShardedLogits) else output)

    # Without all logits, a rank cannot tell how sure the model is.
    if tta == "none" or settings.tta_fraction == 1 or settings.enable_model_parallel:
        weighted = (output_of(view) * share for view, share in views(inputs, tta))
        return functools.reduce(torch.add, weighted)
    plain = output_of(inputs)
    unsure = least_sure(plain, settings.tta_fraction, settings.multi_label)
    (_, own_share), *others = views(inputs[unsure], tta)
    mean = sum((output_of(view) * share for view, share in others), plain[unsure] * own_share)
    return plain.index_copy(0, unsure, mean)


def _answer(
    output: Tensor, labels: Tensor, head: ShardedLinear | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's loss (N), its likeliest class (N), and its five likeliest (N x 5)."""
    if head:
        scored = ShardedLogits(head, output).score(labels, k=5)
        return scored.losses, scored.best[:, 0], scored.best
    loss = binary_cross_entropy if labels.ndim == 2 else cross_entropy
    return loss(output, labels), output.argmax(1), best_five(output)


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
            _answer(nothing, nothing[:, 0].long(), head)

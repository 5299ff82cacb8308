"""The training loss of a micro-batch, with the counts of right answers that are logged beside it.

A loss is a function `(logits, targets)` that returns one value for each sample. It gets any of
`inputs`, `class_counts` and `label_smoothing` too, if it has a further argument of that name.
In a multi-label run, `targets` has a 0 or 1 for each sample and class.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.data.batches import Batches, MicroBatch
from ringdance.data.splits import Data, class_counts
from ringdance.models import leaves_of
from ringdance.objectives.binary_cross_entropy import binary_cross_entropy
from ringdance.objectives.cross_entropy import cross_entropy
from ringdance.parallel import Margin, ShardedLogits
from ringdance.registry import LOSSES
from ringdance.registry.plugins import instantiated, users_code_failed
from ringdance.runs.heads import margin_of
from ringdance.runtime.precision import at_least_float32, autocast, weight_type
from ringdance.utils import UserError

# Beyond these, finding a shard's five best classes would slow the step for the sake of one curve.
_MOST_CLASSES_FOR_TOP5 = 50_000
_TRIAL_IMAGES = 3


def score_sums(loss: Tensor, labels: Tensor, first: Tensor, best: Tensor | None) -> Tensor:
    """Return the loss, the right answers, the samples, and the labels among the best five.

    `first` (N) is each sample's answer, and `best` (N x 5) its best five, or None if unknown.
    """
    if labels.ndim == 2:
        assert best is not None
        in_best = labels.gather(1, best).amax(1)
    else:
        in_best = loss.new_full((), torch.nan) if best is None else best == labels[:, None]
    parts = (loss.detach(), is_right(first, labels), torch.ones_like(first), in_best)
    return torch.stack([part.sum(dtype=torch.float64) for part in parts])


def is_right(answers: Tensor, labels: Tensor) -> Tensor:
    """Return whether each of the `answers` (N) is its label (N), or among its labels (N x C)."""
    if labels.ndim == 2:
        return labels.gather(1, answers[:, None])[:, 0].bool()
    return answers == labels


def best_five(logits: Tensor) -> Tensor:
    """Return each sample's five likeliest classes, or all if there are fewer."""
    return logits.detach().topk(min(5, logits.shape[1])).indices


class TrainingLoss:
    """Calls a loss `function` with what it asks for, also on mixed images.

    With `class_weights` (C), each sample's loss is multiplied by the weight of its class. With a
    `margin`, the function gets the logits with it, and the answers are taken without it.
    """

    def __init__(
        self,
        function: Callable[..., Tensor] = cross_entropy,
        label_smoothing: float = 0.0,
        class_counts: Tensor | None = None,
        class_weights: Tensor | None = None,
        margin: Margin | None = None,
    ) -> None:
        self._class_weights, self._margin = class_weights, margin
        self._function, self._label_smoothing = function, label_smoothing
        self.asks_for = _further_arguments(function)
        offered = {"label_smoothing": label_smoothing, "class_counts": class_counts}
        self._constants = {name: offered[name] for name in offered.keys() & self.asks_for}

    def __call__(
        self, output: Tensor | ShardedLogits, micro_batch: MicroBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, summed over the samples, and its `score_sums`."""
        if isinstance(output, ShardedLogits):
            return self._of_shards(output, micro_batch)
        logits = at_least_float32(output)
        # An image that is mixed from two has two targets, each with its share.
        shares = (
            share * self._weighted(logits, targets, micro_batch.inputs).sum()
            for targets, share in micro_batch.targets
        )
        loss = functools.reduce(torch.add, shares)
        return loss, score_sums(loss, micro_batch.labels, logits.argmax(1), best_five(logits))

    def of_each_sample(self, logits: Tensor, targets: Tensor, inputs: Tensor) -> Tensor:
        """Return the function's own result."""
        if targets.is_floating_point():
            targets = targets.to(logits.dtype)
        if "inputs" in self.asks_for:
            return self._function(logits, targets, inputs=inputs, **self._constants)
        return self._function(logits, targets, **self._constants)

    def _weighted(self, logits: Tensor, targets: Tensor, inputs: Tensor) -> Tensor:
        if self._margin:
            logits = self._margin.apply(logits, targets)
        losses = self.of_each_sample(logits, targets, inputs)
        if self._class_weights is None:
            return losses
        return losses * self._class_weights[targets]

    def _of_shards(self, output: ShardedLogits, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """No rank holds all logits, so the classifier computes cross-entropy itself."""
        has_top5 = output.head.out_features <= _MOST_CLASSES_FOR_TOP5
        targets: Sequence[tuple[Tensor, float | Tensor]] = micro_batch.targets
        weights = None
        if self._class_weights is not None:
            # The classifier takes shares that add up to one, so their sum weighs its result.
            parts = [(labels, share * self._class_weights[labels]) for labels, share in targets]
            weights = functools.reduce(torch.add, (part for _, part in parts))
            targets = [(labels, part / weights) for labels, part in parts]
        scored = output.score(targets, self._label_smoothing, k=5 if has_top5 else 1)
        losses = scored.losses if weights is None else scored.losses * weights
        loss, best = losses.sum(), scored.best if has_top5 else None
        return loss, score_sums(loss, micro_batch.labels, scored.best[:, 0], best)


def _further_arguments(function: Any) -> set[str]:
    """The names after the logits and the targets, unless the user has given them a value."""
    if isinstance(function, nn.Module):
        function = function.forward
    try:
        arguments = list(inspect.signature(function).parameters.values())[2:]
    except (TypeError, ValueError):  # Functions that are written in C may have no signature.
        return set()
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return {argument.name for argument in arguments if _is_open(argument)} - bound.keys()


def _is_open(argument: inspect.Parameter) -> bool:
    default = argument.default
    is_zero = isinstance(default, int | float) and default == 0
    return default is argument.empty or default is None or is_zero


def make_loss(settings: Settings, batches: Batches, device: torch.device) -> TrainingLoss:
    """Find the run's loss, and try it on a few images."""
    function = instantiated(LOSSES.get(settings.loss), f"the loss {settings.loss}")
    weights, margin = None, margin_of(settings)
    if settings.class_balance == "loss":
        weights = _balancing_weights(batches.data).to(device, weight_type(settings.precision))
    if function is cross_entropy:
        return TrainingLoss(
            function, settings.label_smoothing, class_weights=weights, margin=margin
        )
    if function is binary_cross_entropy:
        weighted = functools.partial(function, class_weights=weights)
        return TrainingLoss(weighted, settings.label_smoothing)
    if settings.enable_model_parallel:
        raise UserError(
            f"The loss {settings.loss} does not combine with --enable-model-parallel: no rank "
            "holds all logits, so a sharded classifier computes cross-entropy itself.\n"
            "Keep one of the two."
        )
    if isinstance(function, nn.Module):  # Its tensors, such as class weights, must be at hand.
        function = copy.deepcopy(function).to(device, weight_type(settings.precision))
    counts = None
    if "class_counts" in _further_arguments(function):
        counts = torch.from_numpy(class_counts(batches.data, batches.data.train)).to(device)
    loss = TrainingLoss(function, settings.label_smoothing, counts, weights, margin)
    buffers_before = _copy_of_buffers(function)
    _try_loss(loss, settings, batches.first_inputs(_TRIAL_IMAGES))
    for name, buffer in _copy_of_buffers(function).items():
        if name in buffers_before and not torch.equal(buffer, buffers_before[name]):
            raise UserError(
                f"The loss {settings.loss} changes its buffer {name}, which is neither saved nor "
                "shared by the ranks.\nCall eval() on a teacher, and keep running statistics in "
                "the network. An argument class_counts gets the sizes of the classes."
            )
    return loss


def _balancing_weights(data: Data) -> Tensor:
    """Weights under which all classes count alike. They average to one, so learning rates hold.

    In multi-label data (2 x C), the images without a class and those with it count alike.
    """
    counts = torch.from_numpy(class_counts(data, data.train)).double()
    if data.label_sets is not None:
        counts = torch.stack([len(data.train) - counts, counts])
    mean_count = len(data.train) / (counts > 0).sum(0, dtype=torch.float64)
    return mean_count / counts.clamp(min=1)


def _copy_of_buffers(function: Any) -> dict[str, Tensor]:
    if not isinstance(function, nn.Module):
        return {}
    return {name: buffer.clone() for name, buffer in function.named_buffers()}


def _try_loss(loss: TrainingLoss, settings: Settings, inputs: Tensor) -> None:
    name, count = settings.loss, len(inputs)
    logits = at_least_float32(inputs.new_zeros(count, settings.num_classes)).requires_grad_()
    targets = torch.zeros(count, dtype=torch.int64, device=inputs.device)
    if settings.multi_label:
        targets = torch.zeros_like(logits)
    try:
        with autocast(settings.precision, inputs.device):
            losses = loss.of_each_sample(logits, targets, inputs)
    except Exception as error:
        action = f"Calling the loss {name} with logits of shape {tuple(logits.shape)} and targets"
        raise users_code_failed(action, error) from error
    if not isinstance(losses, Tensor) or losses.shape != (count,):
        found = f"a {type(losses).__name__}"
        if isinstance(losses, Tensor):
            found = f"a tensor of shape {tuple(losses.shape)}"
        raise UserError(
            f"For {count} samples, the loss {name} returns {found}.\n"
            'Return one loss for each sample, as torch\'s losses do with reduction="none". '
            "ringdance takes the mean over all ranks."
        )
    leaves = leaves_of(losses)
    if not any(leaf is logits for leaf in leaves):
        raise UserError(
            f"The loss {name} gives the logits no gradient.\n"
            "Compute it from the logits with torch's operations, without detach() or argmax()."
        )
    if len(leaves) > 1:
        raise UserError(
            f"The loss {name} has parameters that need gradients, and a loss may pass gradients "
            "only to the logits.\nRun a teacher under torch.no_grad(), and use parameters that "
            "should learn only in the network. For a penalty on the weights, use --weight-decay."
        )

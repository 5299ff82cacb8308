"""The scores that a run asks for by name: a user's metrics, and the one that picks best.pt.

A metric is made of sums, so that its value is the same on any number of ranks.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from ringdance.config.settings import Overrides, Settings, flag
from ringdance.data.batches import Batches
from ringdance.data.splits import Data, class_counts
from ringdance.objectives.averages import Estimate
from ringdance.objectives.balanced_accuracy import BalancedAccuracy
from ringdance.objectives.intervals import mean_interval
from ringdance.parallel import Group
from ringdance.registry import METRICS
from ringdance.registry.plugins import instantiated, users_code_failed
from ringdance.registry.standard_scores import (
    RANKING_SCORES,
    RECALLS,
    SET_SCORES,
    USUAL_SCORES,
    StandardScore,
    accept_scores,
    is_search_percent,
)
from ringdance.runs.scores import Criterion
from ringdance.runtime.precision import at_least_float32
from ringdance.training.plan import RunPlan
from ringdance.utils import UserError, did_you_mean, printable, warn

_RESERVED_NAMES = ("count", "correct1", *USUAL_SCORES)
_TRIAL_IMAGES = 3


@runtime_checkable
class Metric(Protocol):
    """A score that is computed from sums over all validation images.

    For --best-metric, higher is better, unless it has an attribute `lower_is_better` that is true.
    """

    def sums(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the sums of one batch, in a shape that is the same for every batch."""

    def compute(self, total: Tensor) -> float:
        """Return the score from the sums of all batches, which are in float64 on the CPU."""


Metrics = Mapping[str, Metric | StandardScore]
"""A run's metrics, by the names of their scores."""


class MeanOfSamples:
    """The metric that averages a `function(logits, targets)` with one value for each sample."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._function = function
        self.lower_is_better = getattr(function, "lower_is_better", False)

    def sums(self, logits: Tensor, targets: Tensor) -> Tensor:
        values = self._function(logits, targets)
        if not isinstance(values, Tensor) or values.shape != targets.shape[:1]:
            raise UserError(
                "does not return a tensor with one value for each sample.\nReturn that, and "
                "ringdance takes the mean. For a score that is not a mean, give an object with "
                "the methods sums(logits, targets) and compute(total)."
            )
        values = values.double()
        return torch.stack([values, torch.ones_like(values), values.square()]).sum(1)

    def compute(self, total: Tensor) -> float:
        return (total[0] / total[1]).item()


class MetricTotals:
    """Adds up the metrics' sums during one validation."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self._totals: dict[str, Tensor] = {}

    def add(self, logits: Tensor, targets: Tensor) -> None:
        """Count one batch of this rank's."""
        for name, metric in self._metrics.items():
            sums = metric.sums(logits, targets).double()
            self._totals[name] = self._totals.get(name, 0) + sums

    def compute(self, group: Group) -> dict[str, float]:
        """Return each metric's score over all ranks' batches. All ranks call it."""
        return {name: estimate.value for name, estimate in self.estimates(group).items()}

    def estimates(self, group: Group, design_effect: float = 1) -> dict[str, Estimate]:
        """As `compute`, with an interval for each score that is a mean over the images."""
        if not self._metrics:
            return {}
        # No allreduce, since a rank that got no batch does not know the sums' shape.
        own = {name: total.cpu() for name, total in self._totals.items()}
        of_ranks = [totals for totals in group.allgather_object(own) if totals]
        if not of_ranks:
            return {}
        estimates = {}
        for name, metric in self._metrics.items():
            total, interval = torch.stack([each[name] for each in of_ranks]).sum(0), None
            if isinstance(metric, MeanOfSamples):
                values, count, squares = total.tolist()
                interval = mean_interval(values, squares, max(1, count), design_effect)
            estimates[name] = Estimate(float(metric.compute(total)), interval)
        return estimates


def find_metrics(plan: RunPlan, batches: Batches, typed: Overrides, warns: bool) -> Metrics:
    """Find the run's metrics and try them. They include the one that picks best.pt."""
    settings = plan.settings
    if settings.open_set:
        _check_search_scores(plan, typed)
        return {}
    found: dict[str, Metric | StandardScore] = {}
    for name in (*settings.metrics, *_further_best_metric(plan)):
        is_stored = "metrics" not in typed
        has_lost_code = is_stored and _hides_users_metric(name, plan)
        if (name not in METRICS or has_lost_code) and is_stored and not plan.will_train:
            if warns:
                warn(f"The run's metric {printable(name)} is left out, as its code was not given.")
            continue
        if has_lost_code:
            raise UserError(
                f"The run's metric {name} is your own, and its code was not given.\n"
                "Give it again, by --plugin MODULE or as metrics= in Python."
            )
        score_name, part = _score_name(name), METRICS.get(name)
        if part is BalancedAccuracy:
            part = StandardScore("balanced_accuracy")
        _refuse_unavailable(part, name, settings)
        if score_name in found or score_name in _RESERVED_NAMES:
            raise UserError(
                f"The run already has a score named {score_name}.\nGive the metric another name."
            )
        if not isinstance(part, StandardScore):
            part = _as_metric(instantiated(part, f"the metric {name}"))
            _try_metric(part, name, batches.first_inputs(1), settings)
        found[score_name] = part
    return found


def _check_search_scores(plan: RunPlan, typed: Overrides) -> None:
    """An open set has no logits for a metric, and always gets all of its own scores."""
    settings = plan.settings
    rates = [accept_scores(rate)[0] for rate in settings.false_accept_rates]
    known = [*RECALLS, *rates, *USUAL_SCORES]
    for setting, names in (("metrics", settings.metrics), ("best_metric", [settings.best_metric])):
        unknown = [name for name in names if name and name not in known]
        if unknown and (plan.will_train or setting in typed):
            raise UserError(
                f"{flag(setting)} {printable(unknown[0])} is no score of --open-set, which "
                f"compares embeddings.\nChoose from {', '.join(known)}."
            )


def find_criterion(plan: RunPlan, metrics: Metrics) -> Criterion:
    """Return the rule that picks best.pt, given the result of `find_metrics`."""
    name, best = plan.settings.best_metric, plan.progress.best
    if name is None:
        return Criterion()
    name = _score_name(name)
    metric = metrics.get(name)
    criterion = Criterion(
        metric=name,
        lower_is_better=bool(getattr(metric, "lower_is_better", name == "loss")),
        breaks_ties=True,
        is_users=isinstance(metric, Metric),
    )
    if best and plan.will_train and best.criterion != criterion:
        raise UserError(
            f"The metric {name} is not the one that has picked this run's best.pt.\n"
            "Give the run the metric that it began with, or start a new run with --weights."
        )
    return criterion


def refuse_undefined(criterion: Criterion, data: Data) -> None:
    """Raise `UserError` if the validation labels leave the `criterion` NaN for every model."""
    two_sided = ["auc"]
    if data.label_sets is not None:
        two_sided.append("balanced_accuracy")
    if criterion.is_users or criterion.metric not in (*two_sided, "map"):
        return
    counts = class_counts(data, data.val)
    if not counts.any():
        cause = "no validation image has a label"
    elif criterion.metric in two_sided and (counts[counts > 0] == len(data.val)).all():
        cause = "all validation images have the same label"
    else:
        return
    raise UserError(
        f"{criterion.metric} cannot pick best.pt, because {cause}.\n"
        "Check the validation labels, or give --best-metric loss."
    )


def _hides_users_metric(name: str, plan: RunPlan) -> bool:
    """Whether a built-in score would silently take the place of a stored run's own metric."""
    if not (plan.checkpoint and name in METRICS.names()):
        return False
    is_built_in = METRICS.get(name) == StandardScore(name)
    if "selection" in plan.checkpoint and plan.progress.val:
        return is_built_in and name in plan.progress.val.of_users
    return is_built_in and plan.settings.best_metric is None  # That release had no such score.


def _score_name(metric: str) -> str:
    return metric.rpartition(":")[2]


def _further_best_metric(plan: RunPlan) -> list[str]:
    """The metric that --best-metric names, unless the run has its score anyway."""
    settings, name = plan.settings, plan.settings.best_metric
    scores = [*USUAL_SCORES, *map(_score_name, settings.metrics)]
    if name is None or name in (*scores, *settings.metrics):
        return []
    if not plan.will_train:  # Nothing is picked then, so the score may be missing.
        return [name] if name in METRICS and not settings.enable_model_parallel else []
    if name not in METRICS and is_search_percent(name):
        raise UserError(f"--best-metric {printable(name)} needs --open-set.\nAdd that.")
    if name not in METRICS:
        known = list(dict.fromkeys([*scores, *METRICS.names()]))
        raise UserError(
            f"--best-metric {printable(name)} is none of the run's scores."
            f"{did_you_mean(name, known)}\n"
            f"Choose from {', '.join(known)}, or add your own with --metrics module:name."
        )
    return [name]


def _refuse_unavailable(part: Any, name: str, settings: Settings) -> None:
    is_standard = isinstance(part, StandardScore)
    if is_standard and part.name in SET_SCORES and not settings.multi_label:
        raise UserError(
            f"The metric {name} is for --multi-label. With one label for each image it equals "
            "top1.\nUse top1."
        )
    if settings.enable_model_parallel and (not is_standard or part.name in RANKING_SCORES):
        raise UserError(
            f"The metric {name} does not combine with --enable-model-parallel: no rank holds "
            "all logits.\nKeep one of the two."
        )


def _as_metric(part: Any) -> Metric:
    return part if isinstance(part, Metric) else MeanOfSamples(part)


@torch.no_grad()
def _try_metric(metric: Metric, name: str, like: Tensor, settings: Settings) -> None:
    """So that a mistake shows now, and not after the first epoch."""
    generator, class_count = torch.Generator().manual_seed(0), settings.num_classes
    logits = at_least_float32(torch.randn(_TRIAL_IMAGES, class_count, generator=generator).to(like))
    targets = torch.arange(_TRIAL_IMAGES, device=like.device) % class_count
    if settings.multi_label:
        targets = F.one_hot(targets, class_count).float()
    try:
        sums, fewer = metric.sums(logits, targets), metric.sums(logits[:2], targets[:2])
        if not isinstance(sums, Tensor) or sums.shape != fewer.shape:
            raise UserError(
                "does not return sums of one shape for every batch.\n"
                "Let its method sums return one tensor that is summed over the samples."
            )
        float(metric.compute(sums.double().cpu()))
    except UserError as error:
        raise UserError(f"The metric {name} {error}") from None
    except Exception as error:
        raise users_code_failed(f"Trying the metric {name}", error) from error

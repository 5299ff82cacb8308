"""Further validation scores, beside the loss and the accuracies that every run has.

A metric is made of sums, so that its value is the same on any number of ranks.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ringdance.config.settings import Overrides
from ringdance.data.batches import Batches
from ringdance.parallel import Group
from ringdance.registry import METRICS
from ringdance.registry.plugins import instantiated, users_code_failed
from ringdance.runs.progress import Scores
from ringdance.runtime.precision import at_least_float32
from ringdance.training.plan import RunPlan
from ringdance.utils import UserError, printable, warn

_TRIAL_IMAGES = 3


@runtime_checkable
class Metric(Protocol):
    """A score that is computed from sums over all validation images."""

    def sums(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the sums of one batch, in a shape that is the same for every batch."""

    def compute(self, total: Tensor) -> float:
        """Return the score from the sums of all batches, which are in float64 on the CPU."""


class MeanOfSamples:
    """The metric that averages a `function(logits, targets)` with one value for each sample."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._function = function

    def sums(self, logits: Tensor, targets: Tensor) -> Tensor:
        values = self._function(logits, targets)
        if not isinstance(values, Tensor) or values.shape != targets.shape:
            raise UserError(
                "does not return a tensor with one value for each sample.\nReturn that, and "
                "ringdance takes the mean. For a score that is not a mean, give an object with "
                "the methods sums(logits, targets) and compute(total)."
            )
        return torch.stack([values, torch.ones_like(values)]).sum(1, dtype=torch.float64)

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
        if not self._metrics:
            return {}
        # No allreduce, since a rank that got no batch does not know the sums' shape.
        own = {name: total.cpu() for name, total in self._totals.items()}
        of_ranks = [totals for totals in group.allgather_object(own) if totals]
        if not of_ranks:
            return {}
        return {
            name: float(metric.compute(torch.stack([each[name] for each in of_ranks]).sum(0)))
            for name, metric in self._metrics.items()
        }


def find_metrics(
    plan: RunPlan, batches: Batches, typed: Overrides, warns: bool
) -> dict[str, Metric]:
    """Find the run's metrics and try them. Returns them by the names of their scores."""
    settings, found = plan.settings, {}
    for name in settings.metrics:
        if name not in METRICS and not plan.will_train and "metrics" not in typed:
            if warns:
                warn(f"The run's metric {printable(name)} is left out, as its code was not given.")
            continue
        if settings.enable_model_parallel:
            raise UserError(
                f"The metric {name} does not combine with --enable-model-parallel: no rank holds "
                "all logits.\nKeep one of the two."
            )
        score_name = name.rpartition(":")[2]
        if score_name in found or score_name in {field.name for field in fields(Scores)}:
            raise UserError(
                f"The run already has a score named {score_name}.\nGive the metric another name."
            )
        found[score_name] = _as_metric(instantiated(METRICS.get(name), f"the metric {name}"))
        _try_metric(found[score_name], name, batches.first_inputs(1), settings.num_classes)
    return found


def _as_metric(part: Any) -> Metric:
    return part if isinstance(part, Metric) else MeanOfSamples(part)


@torch.no_grad()
def _try_metric(metric: Metric, name: str, like: Tensor, class_count: int) -> None:
    """So that a mistake shows now, and not after the first epoch."""
    generator = torch.Generator().manual_seed(0)
    logits = at_least_float32(torch.randn(_TRIAL_IMAGES, class_count, generator=generator).to(like))
    targets = torch.arange(_TRIAL_IMAGES, device=like.device) % class_count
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

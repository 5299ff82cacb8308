"""Logistic regression with an L2 penalty, for one label or any number of labels for an image."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_ITERATIONS = 100
_TOLERANCE = 1e-5  # The change of the objective at which a fit ends.
_MOST_LOGITS_AT_ONCE = 2**24
# About the loss's second derivative near its minimum. It affects only the number of iterations.
_CURVATURE = 0.01
# This keeps the bias of a class without images finite.
_BIAS_PENALTY = 1e-6


class Examples(NamedTuple):
    """`features` (N x D) with their `targets`: classes (N), or 0 and 1 for each class (N x C).

    `weights` have the shape of `targets`, and multiply the loss.
    """

    features: Tensor
    targets: Tensor
    weights: Tensor

    @classmethod
    def of(cls, features: Tensor, targets: Tensor, balanced: bool) -> "Examples":
        """With `balanced`, all classes count alike, or the images with a label and without it."""
        if targets.ndim == 1:
            counts = torch.bincount(targets)[targets]
        else:
            targets = targets.to(features.dtype)
            counts = torch.where(targets == 1, targets.sum(0), (1 - targets).sum(0))
        weights = (1 / counts.double() if balanced else torch.ones_like(counts)).to(features.dtype)
        return cls(features, targets, weights / weights.mean(0))

    def rows(self, chosen: Tensor | slice) -> "Examples":
        """Return some of the examples, with the weights that they have here."""
        return Examples(self.features[chosen], self.targets[chosen], self.weights[chosen])

    def chunks(self, size: int) -> Iterator["Examples"]:
        """Give all examples, `size` at a time."""
        for start in range(0, len(self.features), size):
            yield self.rows(slice(start, start + size))


class Linear(NamedTuple):
    """A classifier's `weight` (C x D) and `bias` (C)."""

    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each of the `targets`."""
    if targets.ndim == 1:
        return F.cross_entropy(logits, targets, reduction="none")
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


class LogisticRegression:
    """Minimises the mean weighted loss plus `penalty` / 2 times the squared weights.

    The penalty is on the weights of standardised features. Each fit begins where the last ended.
    """

    def __init__(self, examples: Examples, class_count: int, has_bias: bool = True) -> None:
        features = examples.features
        self._has_bias = has_bias
        self._mean = features.mean(0) if has_bias else torch.zeros_like(features[0])
        centred = features - self._mean
        covariance = (centred.T @ centred).double() / len(features)
        # The floor keeps a feature that is nearly always zero from being blown up.
        variances = covariance.diagonal()
        deviations = variances.clamp(min=max(0.1 * variances.mean().item(), 1e-30)).sqrt()
        # Along the principal axes the objective is nearly separable, so L-BFGS needs few steps.
        spreads, axes = torch.linalg.eigh(covariance / deviations / deviations[:, None])
        self._spreads = spreads.clamp(min=0).to(features.dtype)
        self._axes = (axes / deviations[:, None]).to(features.dtype)
        for rows in centred.split(4096):
            rows.copy_(rows @ self._axes)
        self._examples = examples._replace(features=centred)
        self._weight = features.new_zeros(class_count, features.shape[1])
        self._bias = features.new_zeros(class_count)

    def fit(self, penalty: float) -> Linear:
        """Return the best classifier under this `penalty`, for the features as they were given."""
        scales = (_CURVATURE * self._spreads + penalty).rsqrt()
        bias_scale = _CURVATURE**-0.5 if self._has_bias else 0.0
        scaled_weight = (self._weight / scales).requires_grad_()
        scaled_bias = (self._bias * _CURVATURE**0.5).requires_grad_()

        def objective() -> Tensor:
            current = Linear(scaled_weight.detach() * scales, scaled_bias.detach() * bias_scale)
            value, gradient = self._objective(current, penalty)
            scaled_weight.grad = gradient.weight * scales
            scaled_bias.grad = gradient.bias * bias_scale
            return value

        torch.optim.LBFGS(
            [scaled_weight, scaled_bias],
            max_iter=_MOST_ITERATIONS,
            tolerance_change=_TOLERANCE,
            history_size=10,
            line_search_fn="strong_wolfe",
        ).step(objective)
        self._weight, self._bias = (
            scaled_weight.detach() * scales,
            scaled_bias.detach() * bias_scale,
        )
        weight = self._weight @ self._axes.T
        return Linear(weight, self._bias - weight @ self._mean)

    def _objective(self, at: Linear, penalty: float) -> tuple[Tensor, Linear]:
        weight, bias = (tensor.requires_grad_() for tensor in at)
        count = len(self._examples.features)
        value = (penalty * weight.square().sum() + _BIAS_PENALTY * bias.square().sum()) / 2
        value.backward()
        total = value.detach().double()
        size = max(1, _MOST_LOGITS_AT_ONCE // len(bias))
        for features, targets, weights in self._examples.chunks(size):
            value = (losses(at.logits(features), targets) * weights).sum() / count
            value.backward()
            total += value.detach()
        assert weight.grad is not None and bias.grad is not None
        return total, Linear(weight.grad, bias.grad)

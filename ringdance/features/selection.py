"""Choosing the penalty of a logistic regression on validation features."""

import math
from typing import NamedTuple

from ringdance.features.regression import Examples, Linear, LogisticRegression
from ringdance.objectives.temperature import best_temperature

PENALTIES = tuple(10 ** (1 - step / 2) for step in range(13))
"""From 10 down to 0.00001."""
_PATIENCE = 2


class Choice(NamedTuple):
    """A `classifier`, the `penalty` that it was fitted with, and its loss on validation."""

    classifier: Linear
    penalty: float
    loss: float


def choose_classifier(train: Examples, val: Examples, class_count: int, has_bias: bool) -> Choice:
    """Fit with ever smaller penalties, and return the classifier with the lowest loss on `val`.

    The loss varies less by chance than an accuracy does. It is taken at each classifier's best
    temperature, since a large penalty would otherwise lose by its low confidence alone. The result
    has that temperature built in.
    """
    regression = LogisticRegression(train, class_count, has_bias)
    choices: list[Choice] = []
    for penalty in PENALTIES:
        fitted = regression.fit(penalty)
        temperature, loss = best_temperature(fitted.logits(val.features), val.targets, val.weights)
        calibrated = Linear(fitted.weight / temperature, fitted.bias / temperature)
        choices.append(Choice(calibrated, penalty, loss if math.isfinite(loss) else math.inf))
        best = min(choices, key=lambda choice: choice.loss)
        if all(best is not choice for choice in choices[-_PATIENCE:]):
            break
    return best

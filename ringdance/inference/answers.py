"""From a batch's logits to each picture's labels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.objectives.thresholds import present_classes


class Prediction(NamedTuple):
    """The best classes with their probabilities. An unreadable file has none, but a `problem`.

    From a multi-label model, a sound file may have no classes too.
    """

    path: str
    labels: tuple[str, ...]
    confidences: tuple[float, ...]
    problem: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def confidence(self) -> float | None:
        return self.confidences[0] if self.confidences else None

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each of the `labels`, and from a multi-label model of every class."""
        return dict(zip(self.labels, self.confidences, strict=True))


class MultiLabelPrediction(Prediction):
    """A prediction that keeps the `shares` of all `classes`, and still unpacks to four fields."""

    classes: Sequence[str] = ()
    shares: Sequence[float] | NDArray[np.float64] = ()

    @property
    def probabilities(self) -> dict[str, float]:
        return dict(zip(self.classes, map(float, self.shares), strict=True))


def likeliest(
    paths: list[str], logits: Tensor, classes: list[str], top_k: int
) -> Iterator[Prediction]:
    """Give each picture the `top_k` classes with the highest of its `logits` (N x C)."""
    best = best_classes(logits, min(top_k, len(classes)))
    return predictions_of(paths, best, logits.softmax(1).gather(1, best), classes)


def predictions_of(
    paths: list[str], best: Tensor, shares: Tensor, classes: list[str]
) -> Iterator[Prediction]:
    """Name each picture's `best` classes (N x K), whose probabilities are `shares`."""
    for path, numbers, confidences in zip(paths, best.tolist(), shares.tolist(), strict=True):
        yield Prediction(path, tuple(classes[number] for number in numbers), tuple(confidences))


def above_thresholds(
    paths: list[str],
    logits: Tensor,
    classes: list[str],
    thresholds: Sequence[float],
    most: int | None = None,
) -> Iterator[Prediction]:
    """Give each picture the classes that reach their thresholds, the likeliest first."""
    present = present_classes(logits, thresholds).cpu().numpy()
    probabilities = logits.double().sigmoid().cpu().numpy()
    for path, is_present, shares in zip(paths, present, probabilities, strict=True):
        numbers = np.flatnonzero(is_present)
        numbers = numbers[np.argsort(-shares[numbers], kind="stable")][:most]
        labels = tuple(classes[number] for number in numbers)
        prediction = MultiLabelPrediction(path, labels, tuple(shares[numbers].tolist()))
        prediction.classes, prediction.shares = classes, shares
        yield prediction


def best_classes(logits: Tensor, count: int) -> Tensor:
    """Return each row's best classes. A tie for the first goes to the lowest, as in validation."""
    first = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, first, -torch.inf).topk(count - 1).indices
    return torch.cat([first, others], dim=1)

"""A validation's scores over all classes, each with its interval and what guessing would give."""

import math
from typing import NamedTuple

import numpy as np

from ringdance.objectives.intervals import (
    Interval,
    auc_trials,
    class_mean_interval,
    loss_interval,
    wilson_interval,
)
from ringdance.objectives.ranking import Ranking
from ringdance.objectives.tallies import Counts, Tallies, Values


class Estimate(NamedTuple):
    """A score and its 95% `interval`. `baseline` is the score of a model that ignores the image."""

    value: float
    interval: Interval | None = None
    baseline: float | None = None


class ImageSums(NamedTuple):
    """Sums over the images: of the loss, the right answers, 1, the top-5 hits and the loss².

    `design_effect` is the number of these images that are worth one independent image.
    """

    loss: float
    correct1: float
    images: float
    correct5: float
    squared_loss: float
    design_effect: float = 1.0


def single_label_scores(sums: ImageSums, tallies: Tallies) -> dict[str, Estimate]:
    """Return all scores but AUC and mAP, for images that have one label each."""
    count, has_images = int(sums.images), tallies.support > 0
    shares = tallies.support[has_images] / count
    largest, class_count = float(shares.max()), len(shares)
    # scikit-learn's macro averages take the classes that occur among the labels or the answers.
    seen = Tallies(*(counts[has_images | (tallies.predicted > 0)] for counts in tallies))
    recalls, support = tallies.recall[has_images], tallies.support[has_images]
    return {
        **_image_means(sums, largest),
        "balanced_accuracy": _class_mean(recalls, support, sums, 100 / class_count),
        "precision": _class_mean(seen.precision, seen.predicted, sums, 100 * largest / class_count),
        "recall": _class_mean(seen.recall, seen.support, sums, 100 / class_count),
        "macro_f1": _class_mean(
            seen.f1, seen.support, sums, 200 * largest / (1 + largest) / class_count
        ),
    }


def multi_label_scores(
    sums: ImageSums, tallies: Tallies, exact_matches: int
) -> dict[str, Estimate]:
    """Return all scores but AUC and mAP, for images that have any number of labels."""
    count, support = int(sums.images), tallies.support
    shares = support / count
    pooled = Tallies(*(counts.sum(keepdims=True) for counts in tallies))
    return {
        **_image_means(sums, float(shares.max())),
        "balanced_accuracy": _two_sided_accuracy(tallies, sums),
        # The baselines are those of finding every class in every image.
        "precision": _class_mean(tallies.precision, tallies.predicted, sums, 100 * shares.mean()),
        "recall": _class_mean(tallies.recall, support, sums),
        "macro_f1": _class_mean(tallies.f1, support, sums, (200 * shares / (1 + shares)).mean()),
        "micro_f1": _class_mean(pooled.f1, pooled.support, sums),
        "exact_match": _share(exact_matches, sums),
    }


def ranking_scores(ranking: Ranking, sums: ImageSums, multi_label: bool) -> dict[str, Estimate]:
    """Return the mean AUC and the mean average precision of the classes that have them."""
    count, support = int(sums.images), ranking.support
    has_positives = support > 0
    has_both = has_positives & (support < count)
    if len(support) == 2 and not multi_label:
        has_both[0] = False  # Its curve mirrors the other's, and is no second measurement.
    aucs, precisions = ranking.auc[has_both], ranking.average_precision[has_positives]
    trials = auc_trials(aucs, support[has_both], count - support[has_both])
    chance = 100 * support.sum() / count / max(1, len(precisions))
    mean_precision = _class_mean(precisions, support[has_positives], sums, chance)
    if mean_precision.interval:
        low, high = mean_precision.interval
        low = max(0.0, low - float(ranking.precision_bias[has_positives].mean()))
        mean_precision = mean_precision._replace(interval=(low, high))
    return {"auc": _class_mean(aucs, trials, sums, 50), "map": mean_precision}


def _image_means(sums: ImageSums, largest_share: float) -> dict[str, Estimate]:
    interval = loss_interval(sums.loss, sums.squared_loss, sums.images, sums.design_effect)
    return {
        "top1": _share(sums.correct1, sums)._replace(baseline=100 * largest_share),
        "top5": _share(sums.correct5, sums),
        "loss": Estimate(sums.loss / sums.images, interval),
    }


def _share(hits: float, sums: ImageSums) -> Estimate:
    percent = 100 * hits / sums.images
    return Estimate(percent, wilson_interval(percent, sums.images / sums.design_effect))


def _class_mean(
    percents: Values, sizes: Values | Counts, sums: ImageSums, baseline: float | None = None
) -> Estimate:
    if not len(percents) or np.isnan(percents).any():
        return Estimate(math.nan)
    interval = class_mean_interval(percents, sizes, sums.images, sums.design_effect)
    return Estimate(float(percents.mean()), interval, None if baseline is None else float(baseline))


def _two_sided_accuracy(tallies: Tallies, sums: ImageSums) -> Estimate:
    """The mean of sensitivity and specificity, over the classes that have images on both sides."""
    count = int(sums.images)
    has_both = (tallies.support > 0) & (tallies.support < count)
    found, predicted, positives = (counts[has_both] for counts in tallies)
    negatives = count - positives
    right = np.concatenate([found, negatives - (predicted - found)])
    sizes = np.concatenate([positives, negatives])
    return _class_mean(100 * right / sizes, sizes, sums, 50)

"""95% confidence intervals of scores. Each is a formula, so it is the same in every run.

A `design_effect` is the factor by which images that depend on each other raise the variance.
"""

import math
from statistics import NormalDist

import numpy as np

from ringdance.objectives.tallies import Counts, Values

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(percent: float, count: float) -> Interval:
    """Return Wilson's interval, in percent, for a share of `count` independent trials."""
    share, spread = percent / 100, _Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    radius = math.sqrt(max(0.0, share * (1 - share)) * spread + spread**2 / 4) / (1 + spread)
    return max(0.0, min(percent, 100 * (centre - radius))), min(100.0, 100 * (centre + radius))


def class_mean_interval(
    percents: Values, sizes: Values | Counts, image_count: float, design_effect: float = 1
) -> Interval:
    """Return the interval of the mean of the classes' scores, each measured on `sizes` trials.

    It is Wilson's interval at Kish's effective sample size, in which small classes weigh most.
    Where those also score worst that is too narrow, so it is widened to the normal interval from
    each class's own variance.
    """
    sizes, mean = np.maximum(sizes, 1), float(percents.mean())
    effective_count = len(sizes) ** 2 / (1 / sizes).sum()
    low, high = wilson_interval(mean, min(float(effective_count), image_count) / design_effect)
    variances = design_effect * percents * (100 - percents) / np.maximum(sizes - 1, 1)
    radius = _Z * math.sqrt(max(0.0, variances.sum())) / len(sizes)
    return max(0.0, min(low, mean - radius)), min(100.0, max(high, mean + radius))


def auc_trials(percents: Values, positives: Counts, negatives: Counts) -> Values:
    """Return how many independent trials would give each AUC its variance by Hanley and McNeil."""
    auc = percents / 100
    # Their two terms depend on which side has the wider spread, which is not known here.
    shared = ((1 - auc) / (2 - auc) + auc / (1 + auc)) / 2
    return positives * negatives / (1 + (positives + negatives - 2) * shared)


def mean_interval(total: float, squares: float, count: float, design_effect: float = 1) -> Interval:
    """Return the normal interval of a mean, from the sums of the values and their squares."""
    mean = total / count
    variance = max(0.0, squares - total * mean) / max(1, count - 1)
    radius = _Z * math.sqrt(design_effect * variance / count)
    return mean - radius, mean + radius


def loss_interval(total: float, squares: float, count: float, design_effect: float = 1) -> Interval:
    """As `mean_interval`, on a logarithmic scale, since a few images have most of the loss."""
    mean = total / count
    if not mean > 0:
        return mean, mean
    _, high = mean_interval(total, squares, count, design_effect)
    factor = math.exp(min(high / mean - 1, _Z))  # The cap is for sums that have overflowed.
    return mean / factor, mean * factor

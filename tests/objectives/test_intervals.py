"""The confidence intervals against SciPy, and how often they hold the true score."""

import numpy as np
import pytest
from scipy import stats

from parallel import SoloGroup
from ringdance.objectives.intervals import mean_interval, wilson_interval
from tests.objectives.reference import draw, own_estimates


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (15, 15), (3, 40), (9400, 10_000)])
def test_wilsons_interval(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(100 * hits / count, count) == pytest.approx(100 * np.array(expected))


def test_the_interval_of_a_mean():
    values = np.random.default_rng(0).exponential(size=200)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert mean_interval(values.sum(), (values**2).sum(), 200) == pytest.approx(expected)


def coverage(count, trials, **kind):
    """For each score, the share of validation sets whose interval holds that of a huge one."""

    def estimates(count, seed):
        logits, targets = draw(count, seed=seed, **kind)
        thresholds = [0.5] * logits.shape[1]
        return own_estimates(logits, targets, SoloGroup(), thresholds, batch_size=count)[0]

    truth = estimates(100_000, seed=trials)
    del truth["top5"]
    found = [estimates(count, seed) for seed in range(trials)]
    return {
        name: np.mean([one[name].interval[0] <= value <= one[name].interval[1] for one in found])
        for name, (value, *_) in truth.items()
    }


def test_the_intervals_hold_the_true_scores():
    assert min(coverage(300, trials=100, class_count=5).values()) >= 0.88


@pytest.mark.long
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("skill", [1, 3])
def test_they_do_so_for_many_kinds_of_data(multi_label, class_count, skill):
    shares = coverage(1000, 400, class_count=class_count, multi_label=multi_label, skill=skill)
    assert min(shares.values()) >= 0.92

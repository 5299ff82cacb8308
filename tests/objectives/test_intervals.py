"""The confidence intervals against SciPy, and how often they hold the true score."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from parallel import SoloGroup
from ringdance.objectives.design_effect import design_effect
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


def test_one_group_is_worth_one_image_and_single_images_are_independent():
    values = np.random.default_rng(0).random((2, 12))
    assert design_effect(np.full(12, 7), values, SoloGroup()) == 12
    assert design_effect(np.arange(12), values, SoloGroup()) == 1


def draw_groups(count, class_count, seed, multi_label=False):
    """`count` groups of uneven sizes. A group's images have one label, and share most noise."""
    generator = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(count), np.ceil(generator.lognormal(1.5, 1, count)).astype(int))
    shared, targets = (part[subjects] for part in draw(count, class_count, seed, multi_label, 0))
    own = torch.from_numpy(generator.normal(size=shared.shape)).float()
    signal = targets - 0.5 if multi_label else F.one_hot(targets, class_count)
    return 0.8 * shared + 0.6 * own + 2 * signal, targets, subjects


def coverage(count, trials, grouped=False, **kind):
    """For each score, the share of validation sets whose interval holds that of a huge one."""

    def estimates(count, seed):
        if grouped:
            logits, targets, subjects = draw_groups(count, seed=seed, **kind)
        else:
            (logits, targets), subjects = draw(count, seed=seed, **kind), None
        thresholds = [0.5] * logits.shape[1]
        return own_estimates(logits, targets, SoloGroup(), thresholds, len(logits), subjects)[0]

    truth = estimates(20_000 if grouped else 100_000, seed=trials)
    del truth["top5"]
    found = [estimates(count, seed) for seed in range(trials)]
    return {
        name: np.mean([one[name].interval[0] <= value <= one[name].interval[1] for one in found])
        for name, (value, *_) in truth.items()
    }


def test_the_intervals_hold_the_true_scores():
    assert min(coverage(300, trials=100, class_count=5).values()) >= 0.88


def test_that_of_map_does_so_although_small_classes_score_too_high():
    assert coverage(100, trials=50, class_count=10, multi_label=True, skill=1)["map"] >= 0.94


@pytest.mark.long
@pytest.mark.parametrize(("count", "least"), [(100, 0.9), (1000, 0.92)])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("skill", [1, 3])
def test_they_do_so_for_many_kinds_of_data(count, least, multi_label, class_count, skill):
    shares = coverage(count, 400, class_count=class_count, multi_label=multi_label, skill=skill)
    assert min(shares.values()) >= least


@pytest.mark.long
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("group_count", [10, 40])
def test_they_do_so_for_groups(multi_label, group_count):
    shares = coverage(group_count, 400, grouped=True, class_count=5, multi_label=multi_label)
    assert min(shares.values()) >= 0.9

"""The scores against scikit-learn, in one process."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics

from parallel import SoloGroup
from ringdance.objectives import ranking
from ringdance.objectives.averages import ImageSums
from ringdance.objectives.ranking import ScoreTable
from ringdance.objectives.scorer import SingleLabelScorer
from ringdance.objectives.thresholds import present_classes
from tests.objectives.reference import assert_as_scikit_learn, draw, hard_cases, own_estimates


def own_scores(logits, targets, thresholds=None):
    estimates, thresholds = own_estimates(logits, targets, SoloGroup(), thresholds)
    return {name: estimate.value for name, estimate in estimates.items()}, thresholds


@pytest.mark.parametrize("name", hard_cases())
def test_every_score_is_scikit_learns(name, monkeypatch):
    monkeypatch.setattr(ranking, "_PIECE_VALUES", 200)  # Several pieces, and blocks of classes.
    logits, targets = hard_cases()[name]
    scores, thresholds = own_scores(logits, targets)
    assert_as_scikit_learn(scores, logits, targets, thresholds)


@pytest.mark.parametrize("name", ["multi-label", "multi-label ties"])
def test_no_threshold_gives_a_better_f1(name):
    logits, targets = hard_cases()[name]
    _, thresholds = own_scores(logits, targets)
    assert thresholds[3] == 0.5  # No image has this class.
    present = present_classes(logits, thresholds)
    for number in (0, 1, 2, 4):
        precision, recall, _ = metrics.precision_recall_curve(targets[:, number], logits[:, number])
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()
        assert metrics.f1_score(targets[:, number], present[:, number]) == pytest.approx(best)
        for rounding in (-1e-5, 1e-5):
            rounded = present_classes(logits + rounding, thresholds)
            assert torch.equal(rounded[:, number], present[:, number])


def test_given_thresholds_stay():
    logits, targets = draw(40, 3, multi_label=True)
    scores, thresholds = own_scores(logits, targets, [0.1, 0.5, 0.9])
    assert thresholds == [0.1, 0.5, 0.9]
    assert_as_scikit_learn(scores, logits, targets, thresholds)


@pytest.mark.parametrize("multi_label", [False, True])
def test_each_class_has_its_own_scores(multi_label):
    logits, targets = draw(90, 4, multi_label=multi_label)
    table = ScoreTable()
    for batch in zip(logits.split(7), targets.split(7), strict=True):
        table.add(*batch)
    found, columns, ranked = table.ranking(SoloGroup()), targets.numpy(), logits
    if not multi_label:
        columns, ranked = np.eye(4)[targets], logits.double().softmax(1)
    expected = [metrics.roc_auc_score(columns, ranked, average=None)]
    expected += [metrics.average_precision_score(columns, ranked, average=None)]
    own = [found.auc, found.average_precision]
    np.testing.assert_allclose(own, 100 * np.array(expected), rtol=0, atol=1e-9)
    assert found.support.tolist() == columns.sum(0).tolist()


@pytest.mark.parametrize("multi_label", [False, True])
def test_nan_logits_have_no_order(multi_label):
    logits, targets = draw(30, 3, multi_label=multi_label)
    logits[4, 1], logits[5, 0] = math.nan, math.inf
    scores, thresholds = own_scores(logits, targets)
    assert [name for name, value in scores.items() if math.isnan(value)] == ["loss", "auc", "map"]
    assert thresholds == ([0.5] * 3 if multi_label else None)


def test_one_class_has_no_auc():
    scores, _ = own_scores(torch.randn(5, 3), torch.ones(5, dtype=torch.int64))
    assert math.isnan(scores["auc"])
    assert scores["map"] == 100


def test_the_counts_take_no_room_for_classes_that_do_not_occur():
    _, labels = draw(500, 50)
    answers = torch.where(torch.arange(500) % 3 == 0, labels.roll(1), labels)
    scorer = SingleLabelScorer(with_ranking=False)
    scorer.add(torch.empty(500, 0), labels * 40_000_000, answers * 40_000_000)
    scores = scorer.estimates(ImageSums(1, 1, 500, 1, 1), SoloGroup())
    expected = metrics.f1_score(labels, answers, average="macro")
    assert scores["macro_f1"].value == pytest.approx(100 * expected, abs=1e-9)
    assert "auc" not in scores


def test_a_baseline_is_the_score_of_always_answering_the_largest_class():
    _, labels = draw(80, 4)
    estimates, _ = own_estimates(torch.tensor([[1.0, 0, 0, 0]] * 80), labels, SoloGroup())
    baselines = {name: e.baseline for name, e in estimates.items() if e.baseline is not None}
    assert len(baselines) == 7
    assert baselines == pytest.approx({name: estimates[name].value for name in baselines})

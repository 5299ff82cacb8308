"""The scores as scikit-learn computes them, and ringdance's own from the same logits."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from parallel import SoloGroup
from ringdance.objectives.averages import ImageSums
from ringdance.objectives.design_effect import design_effect
from ringdance.objectives.scorer import MultiLabelScorer, SingleLabelScorer


def draw(count, class_count, seed=0, multi_label=False, skill=1.5):
    """Logits and targets of uneven classes."""
    generator = torch.Generator().manual_seed(seed)
    shares = 1 / torch.arange(1, class_count + 1)
    noise = torch.randn(count, class_count, generator=generator)
    if multi_label:
        targets = (torch.rand(count, class_count, generator=generator) < shares / 2).float()
        return noise + skill * (targets - 0.5), targets
    targets = torch.multinomial(shares, count, replacement=True, generator=generator)
    return noise + skill * F.one_hot(targets, class_count), targets


def hard_cases():
    """Logits and targets by name."""
    logits, labels = draw(97, 6)
    never_answered = logits - 99 * (torch.arange(6) == 2)
    flags, sets = draw(83, 5, multi_label=True)
    sets[:, 3], sets[:, 4] = 0, 1
    two, two_labels = draw(61, 2)
    return {
        "plain": (logits, labels),
        "ties": (logits.round(), labels),
        "constant": (logits * 0, labels),
        "saturated": (logits.double() * 500, labels),
        "classes without images": (logits, labels % 3),
        "a class that is never answered": (never_answered, labels),
        "two classes": (two * 30, two_labels),
        "one batch": (logits[:9], labels[:9]),
        "multi-label": (flags, sets),
        "multi-label ties": (flags.round(), sets),
    }


def own_estimates(logits, targets, group, thresholds=None, batch_size=10, subjects=None):
    """Deals the batches to the ranks in turn. Returns the estimates and the thresholds."""
    if targets.ndim == 2:
        scorer = MultiLabelScorer(thresholds)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        right = targets.gather(1, logits.argmax(1, keepdim=True))
    else:
        scorer = SingleLabelScorer(with_ranking=True)
        losses = F.cross_entropy(logits, targets, reduction="none")
        right = logits.argmax(1) == targets
    batches = list(zip(logits.split(batch_size), targets.split(batch_size), strict=True))
    for own_logits, own_targets in batches[group.rank :: group.size]:
        scorer.add(own_logits, own_targets, own_logits.argmax(1))
    totals = losses.sum(), right.sum(), len(logits), 0, losses.square().sum()
    sums = ImageSums(*map(float, totals))
    if subjects is not None:
        measures = np.stack([losses.double(), right.flatten().double()])
        sums = sums._replace(design_effect=design_effect(subjects, measures, SoloGroup()))
    return scorer.estimates(sums, group), scorer.thresholds


def expected_scores(logits, targets, thresholds=None):
    """In percent. `thresholds` are for multi-label targets."""
    from sklearn import metrics

    truth = targets.numpy().astype(int)
    if targets.ndim == 1:
        answers, ranked = logits.argmax(1).numpy(), logits.double().softmax(1).numpy()
        columns = np.eye(logits.shape[1], dtype=int)[truth]
    else:
        answers = (logits.double().sigmoid().numpy() >= np.array(thresholds)).astype(int)
        ranked, columns = logits.numpy(), truth
    present = np.flatnonzero(columns.any(0))
    mixed = [number for number in present if not columns[:, number].all()]
    macro = {"average": "macro", "zero_division": 0}
    means = metrics.precision_recall_fscore_support(truth, answers, **macro)
    scores = dict(zip(("precision", "recall", "macro_f1"), means, strict=False))
    scores["map"] = metrics.average_precision_score(columns[:, present], ranked[:, present])
    scores["auc"] = metrics.roc_auc_score(columns[:, mixed], ranked[:, mixed])
    if targets.ndim == 2:
        each = [metrics.balanced_accuracy_score(truth[:, n], answers[:, n]) for n in mixed]
        scores["balanced_accuracy"] = np.mean(each)
        scores["micro_f1"] = metrics.f1_score(truth, answers, average="micro", zero_division=0)
        scores["exact_match"] = metrics.accuracy_score(truth, answers)
    else:
        with warnings.catch_warnings(action="ignore"):  # Of answers that are no image's label.
            scores["balanced_accuracy"] = metrics.balanced_accuracy_score(truth, answers)
        if logits.shape[1] == 2:
            scores["auc"] = metrics.roc_auc_score(truth, ranked[:, 1])
    return {name: 100 * float(value) for name, value in scores.items()}


def assert_as_scikit_learn(scores, logits, targets, thresholds=None):
    expected = expected_scores(logits, targets, thresholds)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)

"""The probe's logistic regression, against scikit-learn's."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression as Reference
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ringdance.features import regression
from ringdance.features.regression import Examples, LogisticRegression
from ringdance.features.selection import PENALTIES, choose_classifier
from ringdance.objectives.temperature import best_temperature


def drawn(count, width=12, seed=0, signal=1.0):
    """Correlated features of three uneven classes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 2]).repeat(count)[:count]
    noise = torch.randn(count, width, generator=generator, dtype=torch.float64)
    features = noise + noise[:, :1] + 5
    features[:, 1:4] += signal * torch.eye(3)[labels]
    return features, labels


def reference(features, labels, penalty, balanced):
    weight = "balanced" if balanced else None
    fitted = Reference(C=1 / penalty / len(labels), class_weight=weight, tol=1e-9, max_iter=2000)
    pipeline = make_pipeline(StandardScaler(), fitted).fit(features, labels)
    return torch.from_numpy(pipeline.predict_proba(features))


@pytest.mark.parametrize("balanced", [False, True])
def test_one_label(balanced, monkeypatch):
    monkeypatch.setattr(regression, "_MOST_LOGITS_AT_ONCE", 200)
    features, labels = drawn(300)
    fitting = LogisticRegression(Examples.of(features, labels, balanced), 3)
    for penalty in (1, 0.01):
        found = fitting.fit(penalty).logits(features).softmax(1)
        expected = reference(features, labels, penalty, balanced)
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("balanced", [False, True])
def test_several_labels(balanced):
    features, labels = drawn(300)
    targets = torch.stack([labels > 0, labels > 1], 1)
    fitted = LogisticRegression(Examples.of(features, targets, balanced), 2).fit(0.05)
    for found, column in zip(fitted.logits(features).sigmoid().T, targets.T, strict=True):
        expected = reference(features, column, 0.05, balanced)[:, 1]
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_constant_features_a_class_without_images_and_no_bias():
    features, labels = drawn(100, signal=10)
    features[:, 5] = 0
    for has_bias in (True, False):
        fitted = LogisticRegression(Examples.of(features, labels, True), 4, has_bias).fit(1e-3)
        assert fitted.logits(features).argmax(1).equal(labels)
        assert has_bias or not fitted.bias.any()


def test_the_penalty_with_the_lowest_validation_loss_is_chosen():
    train, val = (Examples.of(*drawn(n, 60, seed=n), balanced=True) for n in (210, 2100))
    scaler, losses = StandardScaler().fit(train.features), {}
    for penalty in PENALTIES[:8]:
        fitted = Reference(C=1 / penalty / 210, class_weight="balanced", max_iter=2000)
        fitted.fit(scaler.transform(train.features), train.targets)
        logits = torch.from_numpy(fitted.decision_function(scaler.transform(val.features)))
        losses[penalty] = best_temperature(logits, val.targets, val.weights)[1]
    choice = choose_classifier(train, val, 3, has_bias=True)
    assert choice.penalty == min(losses, key=losses.get)
    assert choice.loss == pytest.approx(losses[choice.penalty], abs=2e-3)
    calibrated = choice.classifier.logits(val.features)
    assert best_temperature(calibrated, val.targets, val.weights)[0] == pytest.approx(1, abs=1e-3)


def test_the_temperature_of_overconfident_logits_is_found():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 4, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert best_temperature(3 * logits, labels)[0] == pytest.approx(3, rel=0.03)


def test_a_few_right_answers_do_not_give_certainty():
    logits = 30 * torch.eye(2).repeat(4, 1)
    temperature, _ = best_temperature(logits, logits.argmax(1))
    assert (logits / temperature).softmax(1).max() == pytest.approx(9 / 10, abs=1e-3)

"""The scores of an open set, against scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve
from sklearn.neighbors import NearestNeighbors

from parallel import SoloGroup
from ringdance.objectives import retrieval
from ringdance.objectives.retrieval import Gallery

RATES = (0.3, 0.01, 0.001, 1e-9)


def scores_of(embeddings, labels, rates=RATES):
    gallery = Gallery(torch.as_tensor(embeddings), torch.as_tensor(labels), SoloGroup())
    estimates = gallery.search_scores() | gallery.accept_scores(rates)
    return {name: estimate.value for name, estimate in estimates.items()}


def reference_scores(embeddings, labels, rates=RATES):
    """From the whole matrix of cosines."""
    units = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    is_query = np.bincount(labels)[labels] > 1
    _, nearest = NearestNeighbors(n_neighbors=5, metric="cosine").fit(units).kneighbors()
    hits = (labels[nearest] == labels[:, None])[is_query]
    scores = {f"recall_at_{k}": 100 * hits[:, :k].any(1).mean() for k in (1, 5)}
    cosines, is_match = units @ units.T, labels[:, None] == labels
    weights = np.exp(20 * cosines) * (1 - np.eye(len(units)))
    scores["loss"] = -np.log(((weights * is_match).sum(1) / weights.sum(1))[is_query]).mean()
    pairs = np.triu_indices(len(units), 1)
    false, true, _ = roc_curve(is_match[pairs], cosines[pairs], drop_intermediate=False)
    others = np.sort(cosines[pairs][~is_match[pairs]])[::-1]
    for rate in rates:
        name = np.format_float_positional(rate)
        scores[f"tar_at_far_{name}"] = 100 * true[false <= rate].max()
        scores[f"cosine_at_far_{name}"] = others[math.floor(rate * len(others) + 1e-9)]
    return scores


def clusters(count=400, classes=120):
    """Some classes have one image."""
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=count)
    return generator.normal(size=(classes, 8))[labels] + generator.normal(
        0, 0.5, (count, 8)
    ), labels


@pytest.mark.parametrize("block_rows", [1, 7, 1000])
def test_the_scores_are_those_of_the_whole_matrix(block_rows, monkeypatch):
    monkeypatch.setattr(retrieval, "_LEAST_BLOCK_ROWS", block_rows)
    monkeypatch.setitem(retrieval._BLOCK_VALUES, "cpu", 0)
    found, expected = scores_of(*clusters()), reference_scores(*clusters())
    assert 20 < found["recall_at_1"] < found["recall_at_5"] < 100
    assert found == pytest.approx(expected, abs=1e-7)


def test_the_order_of_the_images_changes_nothing():
    embeddings, labels = clusters()
    embeddings[:50] = embeddings[50:100]  # Copies make ties.
    order = np.random.default_rng(1).permutation(len(labels))
    found = scores_of(embeddings[order], labels[order])
    assert found == pytest.approx(scores_of(embeddings, labels), abs=1e-13)


def test_cosines_that_crowd_together_are_still_told_apart():
    embeddings, labels = clusters(100, 20)
    embeddings = np.column_stack([embeddings / 300, np.ones(100)])
    assert scores_of(embeddings, labels) == pytest.approx(
        reference_scores(embeddings, labels), abs=0.5
    )


@pytest.mark.parametrize("value", [1.0, 0.0, math.nan, math.inf])
def test_one_embedding_for_all_images_finds_nothing(value):
    found = scores_of(np.full((40, 4), value), np.arange(40) // 2)
    assert all(map(math.isfinite, found.values()))
    assert found["recall_at_1"] == found["recall_at_5"] == found["tar_at_far_0.3"] == 0
    assert found["loss"] == pytest.approx(math.log(39))


def test_opposite_classes_are_perfect():
    found = scores_of(np.array([[2.0, 0], [1, 0], [-1, 0], [-3, 0]]), np.array([5, 5, 9, 9]))
    assert found["recall_at_1"] == found["tar_at_far_0.000000001"] == 100
    assert found["cosine_at_far_0.01"] == -1

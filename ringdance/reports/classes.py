"""The report's table of classes, and its confusion matrix. Neither grows with the square of C."""

import math
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review

_MOST_ROWS = 5000
_MOST_CLASSES_IN_A_WHOLE_MATRIX = 102  # Food-101, Caltech-101 and Flowers-102 still fit.
_MOST_CONFUSED_CLASSES = 30
_SHADES = 8


class ClassRow(NamedTuple):
    """One class's counts, and its scores in percent. A score that is undefined is None."""

    name: str
    support: int
    precision: float | None
    recall: float | None
    f1: float
    auc: float | None
    average_precision: float | None
    threshold: float | None
    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int


class ClassTable(NamedTuple):
    """The `rows` of the weakest classes first.

    Of the others, `left_out` are too many to show, and `unseen` have no image and no answer.
    """

    rows: list[ClassRow]
    left_out: int
    unseen: int


class Cell(NamedTuple):
    """So many `images` of a row's class got one answer. `shade` grows with their `share` of it."""

    images: int
    share: float

    @property
    def shade(self) -> int:
        # By the root, so that a confusion of a few percent still shows.
        return math.ceil(_SHADES * math.sqrt(self.share))


class Matrix(NamedTuple):
    """`cells[i][j]` counts the images of `classes[i]` that were taken for `classes[j]`.

    Unless it `is_whole`, each row has one more cell, for all other answers.
    """

    classes: list[str]
    cells: list[list[Cell]]
    is_whole: bool


def class_table(review: "Review") -> ClassTable:
    """Score each class that has images or was given as an answer, in the order of their F1."""
    tallies = review.tallies()
    found, predicted, support = tallies
    precision, recall, f1 = tallies.precision, tallies.recall, tallies.f1
    seen = np.flatnonzero(predicted + support)
    # A class without images has an F1 of 0, which says little of the model.
    order = seen[np.lexsort((f1[seen], support[seen] == 0))]
    ranking, thresholds, image_count = review.ranking, review.thresholds, review.image_count
    rows = [
        ClassRow(
            name=review.classes[number],
            support=int(support[number]),
            precision=float(precision[number]) if predicted[number] else None,
            recall=float(recall[number]) if support[number] else None,
            f1=float(f1[number]),
            auc=_defined(ranking.auc[number]) if ranking else None,
            average_precision=_defined(ranking.average_precision[number]) if ranking else None,
            threshold=thresholds[number] if thresholds else None,
            true_positives=int(found[number]),
            false_positives=int(predicted[number] - found[number]),
            false_negatives=int(support[number] - found[number]),
            true_negatives=int(image_count - predicted[number] - support[number] + found[number]),
        )
        for number in order[:_MOST_ROWS]
    ]
    return ClassTable(rows, len(seen) - len(rows), len(review.classes) - len(seen))


def _defined(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def confusion_matrix(review: "Review") -> Matrix:
    """Return the matrix of all classes that occur, or if they are many, of the most confused."""
    numbers = sorted({number for pair in review.answers for number in pair})
    is_whole = len(numbers) <= _MOST_CLASSES_IN_A_WHOLE_MATRIX
    if not is_whole:
        numbers = _most_confused(review.answers)
    support, cells = review.tallies().support, []
    for truth in numbers:
        counts, images = [review.answers[truth, answer] for answer in numbers], int(support[truth])
        if not is_whole:
            counts.append(images - sum(counts))
        cells.append([Cell(count, count / max(1, images)) for count in counts])
    return Matrix([review.classes[number] for number in numbers], cells, is_whole)


def _most_confused(answers: Counter[tuple[int, int]]) -> list[int]:
    """The classes of the most frequent wrong pairs, in an order that keeps each pair close."""
    chosen: dict[int, None] = {}
    for pair, _ in answers.most_common():
        if pair[0] == pair[1]:
            continue
        if len(chosen.keys() | pair) > _MOST_CONFUSED_CLASSES:
            break
        chosen |= dict.fromkeys(pair)
    return list(chosen)

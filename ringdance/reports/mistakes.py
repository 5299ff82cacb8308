"""Where a model errs: it is validated once more, and its answers are counted."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ringdance.config.settings import Overrides
from ringdance.data.batches import Batches, MicroBatch
from ringdance.data.files.file_list import FileList
from ringdance.data.images import Split
from ringdance.data.splits import VALIDATION
from ringdance.data.transforms.augment import Preprocessing
from ringdance.objectives.ranking import MOST_RANKED_VALUES, Ranking, ScoreTable
from ringdance.objectives.tallies import Counts, Tallies, tally_sets
from ringdance.objectives.thresholds import DEFAULT_THRESHOLD, present_classes
from ringdance.parallel import SoloGroup
from ringdance.reports.thumbnails import to_picture
from ringdance.training.stored_run import open_for_validation, validation_logits

_MOST_PICTURES = 24

Names = Iterator[tuple[int, str]]
"""The number and the name of each validation image that is still to come."""


class Mistake(NamedTuple):
    """A wrong answer for the validation image `number`. Mistakes order by their confidence."""

    confidence: float
    number: int
    name: str
    truth: str
    answer: str
    picture: Image.Image


class LabelMistake(NamedTuple):
    """A multi-label image's `right`, `missed` and `extra` classes, each with its probability.

    `confidence` is that of the surest of its wrong decisions.
    """

    confidence: float
    number: int
    name: str
    right: list[tuple[str, float]]
    missed: list[tuple[str, float]]
    extra: list[tuple[str, float]]
    picture: Image.Image


@dataclass
class Review:
    """What a model has answered on the validation images.

    `answers` counts each pair of a true and an answered class that has occurred. `worst` is a heap
    of the most confident mistakes. `ranking` is missing if it would take too much memory.
    """

    classes: list[str]
    step: int
    answers: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake | LabelMistake] = field(default_factory=list)
    ranking: Ranking | None = None
    thresholds: Sequence[float] | None = None

    @property
    def image_count(self) -> int:
        """The number of images that were scored."""
        return self.answers.total()

    @property
    def right_count(self) -> int:
        """The number of images with no mistake."""
        return sum(count for (truth, answer), count in self.answers.items() if truth == answer)

    def add(self, batch: MicroBatch, logits: Tensor, names: Names, steps: Preprocessing) -> None:
        """Count the `logits` (N x C) for a batch, and keep pictures of its worst mistakes."""
        truths, answers = batch.labels.tolist(), logits.argmax(1).tolist()
        confidences = logits.softmax(1).amax(1).tolist()
        rows = zip(batch.inputs, truths, answers, confidences, strict=True)
        for image, truth, answer, confidence in rows:
            number, name = next(names)
            self.answers[truth, answer] += 1
            if truth != answer and self.would_keep(confidence):
                pair = self.classes[truth], self.classes[answer]
                self.keep(Mistake(confidence, number, name, *pair, to_picture(image, steps)))

    def would_keep(self, confidence: float) -> bool:
        """Tell whether a mistake of this confidence is among the worst so far."""
        return len(self.worst) < _MOST_PICTURES or confidence > self.worst[0].confidence

    def keep(self, mistake: Mistake | LabelMistake) -> None:
        """Add a mistake to the worst. If they are too many, the least confident one goes."""
        heapq.heappush(self.worst, mistake)
        if len(self.worst) > _MOST_PICTURES:
            heapq.heappop(self.worst)

    def tallies(self) -> Tallies:
        """Count each class's right answers, all its answers, and its images."""
        found, predicted, support = np.zeros((3, len(self.classes)), np.int64)
        for (truth, answer), count in self.answers.items():
            found[truth] += count if truth == answer else 0
            predicted[answer] += count
            support[truth] += count
        return Tallies(found, predicted, support)

    def by_class(self) -> list[tuple[str, int, int]]:
        """List each class with its number of images and of right answers, the weakest first."""
        found, _, support = self.tallies()
        rows = [(self.classes[c], int(support[c]), int(found[c])) for c in np.flatnonzero(support)]
        return sorted(rows, key=lambda row: row[2] / row[1])

    def confusions(self, most: int) -> list[tuple[str, str, int]]:
        """List the most frequent pairs of a true class and a wrong answer, with their counts."""
        wrong = ((pair, count) for pair, count in self.answers.most_common() if pair[0] != pair[1])
        chosen = itertools.islice(wrong, most)
        return [(self.classes[truth], self.classes[answer], n) for (truth, answer), n in chosen]


class MultiLabelReview(Review):
    """A review of a model that decides on each class by its threshold. It has no `answers`."""

    def __init__(self, classes: list[str], step: int, thresholds: Sequence[float] | None) -> None:
        super().__init__(classes, step, thresholds=thresholds or [DEFAULT_THRESHOLD] * len(classes))
        self._counts: Counts = np.zeros((3, len(classes)), np.int64)
        self._image_count = self._right_count = 0

    @property
    def image_count(self) -> int:
        return self._image_count

    @property
    def right_count(self) -> int:
        return self._right_count

    def add(self, batch: MicroBatch, logits: Tensor, names: Names, steps: Preprocessing) -> None:
        targets, present = batch.labels.bool().cpu(), present_classes(logits, self.thresholds).cpu()
        self._counts += tally_sets(targets.numpy(), present.numpy())
        probabilities = logits.double().sigmoid().cpu()
        rows = zip(batch.inputs, targets, present, probabilities, strict=True)
        for image, truth, given, shares in rows:
            number, name = next(names)
            self._image_count += 1
            if truth.equal(given):
                self._right_count += 1
                continue
            confidence = torch.where(given, shares, 1 - shares)[truth != given].max().item()
            if self.would_keep(confidence):
                kinds = (truth & given, truth & ~given, given & ~truth)
                right, missed, extra = (self._named(kind, shares) for kind in kinds)
                picture = to_picture(image, steps)
                self.keep(LabelMistake(confidence, number, name, right, missed, extra, picture))

    def _named(self, chosen: Tensor, shares: Tensor) -> list[tuple[str, float]]:
        """The `chosen` classes with their probabilities, the likeliest first."""
        numbers = chosen.nonzero().flatten().tolist()
        pairs = [(self.classes[number], shares[number].item()) for number in numbers]
        return sorted(pairs, key=lambda pair: -pair[1])

    def tallies(self) -> Tallies:
        return Tallies(*self._counts)


def review(checkpoint: Path, typed: Overrides) -> Review:
    """Validate a checkpoint on its run's own images, or on those that `typed` names."""
    with open_for_validation(checkpoint, typed) as trainer:
        data, progress = trainer.batches.data, trainer.plan.progress
        found = Review(data.classes, progress.step)
        if data.label_sets is not None:
            found = MultiLabelReview(data.classes, progress.step, progress.thresholds)
        names, scores = enumerate(_image_names(trainer.batches)), ScoreTable()
        can_rank = len(data.val) * len(data.classes) <= MOST_RANKED_VALUES
        for batch, logits in validation_logits(trainer):
            found.add(batch, logits, names, trainer.plan.preprocessing)
            if can_rank:
                scores.add(logits, batch.labels)
    if scores.pieces:
        found.ranking = scores.ranking(SoloGroup())
    return found


def _image_names(batches: Batches) -> Iterator[str]:
    """Name the images in the order in which validation gives them, without the broken ones.

    The loader learns which are broken as it goes, so take each name after its image.
    """
    split, loader = batches.data.val, batches.loader
    files = split.files if isinstance(split, Split) else split
    if not isinstance(files, FileList):
        return (f"validation image {number}" for number in itertools.count())
    broken = loader.broken[VALIDATION] if loader else {}
    places = (files.location(sample) for sample in range(len(files)))
    decoded = (place for place in places if str(place) not in broken)
    return (place.member or place.path.removeprefix(f"{files.root}/") for place in decoded)

"""Where a model errs: it is validated once more, and its answers are counted."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ringdance.config.settings import Overrides
from ringdance.data.batches import Batches
from ringdance.data.files.file_list import FileList
from ringdance.data.loaders.loader import VALIDATION
from ringdance.reports.thumbnails import to_picture
from ringdance.training.stored_run import open_for_validation, validation_logits

_MOST_PICTURES = 24


class Mistake(NamedTuple):
    """A wrong answer for the validation image `number`. Mistakes order by their confidence."""

    confidence: float
    number: int
    name: str
    truth: str
    answer: str
    picture: Image.Image


@dataclass
class Review:
    """What a model has answered on the validation images.

    `answers` counts each pair of a true and an answered class. `worst` is a heap of the most
    confident mistakes.
    """

    classes: list[str]
    step: int
    answers: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def would_keep(self, confidence: float) -> bool:
        """Tell whether a mistake of this confidence is among the worst so far."""
        return len(self.worst) < _MOST_PICTURES or confidence > self.worst[0].confidence

    def keep(self, mistake: Mistake) -> None:
        """Add a mistake to the worst. If they are too many, the least confident one goes."""
        heapq.heappush(self.worst, mistake)
        if len(self.worst) > _MOST_PICTURES:
            heapq.heappop(self.worst)

    def by_class(self) -> list[tuple[str, int, int]]:
        """List each class with its number of images and of right answers, the weakest first."""
        counts = Counter[int]()
        for (truth, _), count in self.answers.items():
            counts[truth] += count
        rows = [(self.classes[c], count, self.answers[c, c]) for c, count in sorted(counts.items())]
        return sorted(rows, key=lambda row: row[2] / row[1])

    def confusions(self, most: int) -> list[tuple[str, str, int]]:
        """List the most frequent pairs of a true class and a wrong answer, with their counts."""
        wrong = ((pair, count) for pair, count in self.answers.most_common() if pair[0] != pair[1])
        chosen = itertools.islice(wrong, most)
        return [(self.classes[truth], self.classes[answer], n) for (truth, answer), n in chosen]


def review(checkpoint: Path, typed: Overrides) -> Review:
    """Validate a checkpoint on its run's own images, or on those that `typed` names."""
    with open_for_validation(checkpoint, typed) as trainer:
        classes = trainer.batches.data.classes
        found = Review(classes, trainer.plan.progress.step)
        names = enumerate(_image_names(trainer.batches))
        for batch, logits in validation_logits(trainer):
            truths, answers = batch.labels.tolist(), logits.argmax(1).tolist()
            confidences = logits.softmax(1).amax(1).tolist()
            rows = zip(batch.inputs, truths, answers, confidences, strict=True)
            for image, truth, answer, confidence in rows:
                number, name = next(names)
                found.answers[truth, answer] += 1
                if truth != answer and found.would_keep(confidence):
                    picture = to_picture(image, trainer.plan.preprocessing)
                    found.keep(
                        Mistake(confidence, number, name, classes[truth], classes[answer], picture)
                    )
    return found


def _image_names(batches: Batches) -> Iterator[str]:
    """Name the images in the order in which validation gives them, without the broken ones.

    The loader learns which are broken as it goes, so take each name after its image.
    """
    split, loader = batches.data.val, batches.loader
    if not (isinstance(split, FileList) and loader):
        return (f"validation image {number}" for number in itertools.count())
    places = (split.location(sample) for sample in range(len(split)))
    decoded = (place for place in places if str(place) not in loader.broken[VALIDATION])
    return (place.member or place.path.removeprefix(f"{split.root}/") for place in decoded)

"""Where a model errs: it is validated once more, and each answer is kept count of."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from ringdance.config.settings import Overrides
from ringdance.data.batches import Batches
from ringdance.data.files.file_list import FileList
from ringdance.data.loaders.loader import VALIDATION
from ringdance.parallel import SoloGroup
from ringdance.reports.thumbnails import to_picture
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.precision import at_least_float32
from ringdance.training.run import open_trainer
from ringdance.training.trainer import Trainer

_MOST_PICTURES = 24


class Mistake(NamedTuple):
    confidence: float
    number: int
    name: str
    truth: str
    answer: str
    picture: Image.Image


@dataclass
class Review:
    """`answers` counts each pair of a true and an answered class. `worst` is a heap."""

    classes: list[str]
    step: int
    answers: Counter[tuple[int, int]] = field(default_factory=Counter)
    worst: list[Mistake] = field(default_factory=list)

    def by_class(self) -> list[tuple[str, int, int]]:
        """Each class that has images, with their count and the right answers. The weakest first."""
        counts = Counter[int]()
        for (truth, _), count in self.answers.items():
            counts[truth] += count
        rows = [(self.classes[c], count, self.answers[c, c]) for c, count in sorted(counts.items())]
        return sorted(rows, key=lambda row: row[2] / row[1])

    def confusions(self, most: int) -> list[tuple[str, str, int]]:
        wrong = ((pair, count) for pair, count in self.answers.most_common() if pair[0] != pair[1])
        chosen = itertools.islice(wrong, most)
        return [(self.classes[truth], self.classes[answer], n) for (truth, answer), n in chosen]


def review(checkpoint: Path, typed: Overrides) -> Review:
    """On the run's own validation data, or on what `typed` names."""
    flags = {"resume": str(checkpoint), "evaluate": True, "enable_model_parallel": False}
    try:
        with open_trainer(typed | flags, SoloGroup()) as trainer:
            return _review(trainer)
    except AgreedFailure as failure:
        raise failure.error from None


def _names(batches: Batches) -> Iterator[str]:
    """Of the images that validation has given so far, which leaves out the broken ones."""
    split, loader = batches.data.val, batches.loader
    if not (isinstance(split, FileList) and loader):
        return (f"validation image {number}" for number in itertools.count())
    places = (split.location(sample) for sample in range(len(split)))
    sound = (place for place in places if str(place) not in loader.broken[VALIDATION])
    return (place.member or place.path.removeprefix(f"{split.root}/") for place in sound)


@torch.no_grad()
def _review(trainer: Trainer) -> Review:
    classes, names = trainer.batches.data.classes, enumerate(_names(trainer.batches))
    found = Review(classes, trainer.plan.progress.step)
    with trainer.step.evaluation_model() as model, trainer.step.autocast():
        for inputs, labels in trainer.batches.val():
            logits = at_least_float32(model(inputs))
            columns = (labels, logits.argmax(1), logits.softmax(1).amax(1))
            rows = zip(inputs, *(column.tolist() for column in columns), names, strict=False)
            for image, truth, answer, confidence, (number, name) in rows:
                found.answers[truth, answer] += 1
                is_full = len(found.worst) == _MOST_PICTURES
                if truth != answer and not (is_full and confidence <= found.worst[0].confidence):
                    picture = to_picture(image, trainer.plan.preprocessing)
                    new = Mistake(
                        confidence, number, name, classes[truth], classes[answer], picture
                    )
                    (heapq.heapreplace if is_full else heapq.heappush)(found.worst, new)
    return found

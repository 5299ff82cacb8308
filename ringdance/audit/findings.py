"""An audit from the trainer's flags to its findings."""

import contextlib
import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ringdance.audit.copies import find_copies, thumbnails
from ringdance.audit.images import Images
from ringdance.audit.labels import FOLDS, doubted_labels, held_out_logits
from ringdance.config.settings import Overrides
from ringdance.data.transforms.augment import Preprocessing
from ringdance.training.data_lines import data_rows
from ringdance.training.probing import Probing
from ringdance.training.run import open_alone
from ringdance.utils import UserError, printable, say

KINDS = ("label", "duplicate", "leak")
_COLUMNS = ("kind", "path", "label", "suggested", "other_path", "score")


class Finding(NamedTuple):
    """A doubt about the `image` with this number. A label has a `suggested` one, a copy `other`."""

    kind: str
    image: int
    score: float
    suggested: str = ""
    other: int | None = None


@dataclass(frozen=True)
class Audit:
    """The `findings` by kind, the likeliest first.

    `typical` has for each label an image that the classifier is surest to have it.
    """

    images: Images
    findings: dict[str, list[Finding]]
    typical: dict[str, int]
    preprocessing: Preprocessing

    def label_of(self, image: int) -> str:
        return self.images.label_text(self.images.targets[image])

    def as_csv(self) -> bytes:
        """Return the table, with a row for each finding."""
        text, paths = io.StringIO(), self.images.paths
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for findings in self.findings.values():
            for kind, image, score, suggested, other in findings:
                other_path = "" if other is None else paths[other]
                label = self.label_of(image)
                writer.writerow([kind, paths[image], label, suggested, other_path, f"{score:.6f}"])
        return text.getvalue().encode(errors="surrogateescape")


@contextlib.contextmanager
def open_audit(flags: Overrides) -> Iterator[Audit]:
    """Audit the data that the trainer's `flags` name. Its pictures can be read within the block."""
    fixed = {"recipe": "probe", "probe": "only", "dry_run": True}
    with open_alone(flags | fixed) as trainer:
        assert isinstance(trainer, Probing)
        yield _audit(trainer)


def _audit(trainer: Probing) -> Audit:
    settings, data = trainer.settings, trainer.batches.data
    for title, text in (*data_rows(settings, data), *(("note", note) for note in data.notes)):
        say(f"{title:<9} {printable(text)}")
    images = Images(trainer)
    if len(images) < 2 * FOLDS:
        raise UserError(
            f"The data has {len(images)} readable images, and cross-validation needs {2 * FOLDS}.\n"
            "Look at so few by eye."
        )
    device = trainer.step.device
    features, targets = images.features.to(device), images.targets.to(device)
    logits = held_out_logits(features, targets, len(images.classes), settings.seed)
    doubts = doubted_labels(logits, targets)
    findings: dict[str, list[Finding]] = {kind: [] for kind in KINDS}
    for image, score in zip(doubts.images.tolist(), doubts.scores.tolist(), strict=True):
        suggested = images.label_text(doubts.suggested[image])
        findings["label"].append(Finding("label", image, score, suggested))
    splits = _intended_splits(images, trainer)
    copies = find_copies(images.features, _thumbnails(images), splits)
    for image, other, score in zip(*(column.tolist() for column in copies), strict=True):
        kind = "duplicate" if splits[image] == splits[other] else "leak"
        findings[kind].append(Finding(kind, image, score, other=other))
    return Audit(images, findings, _typical(images, logits.cpu()), trainer.plan.preprocessing)


def _intended_splits(images: Images, trainer: Probing) -> NDArray[np.int64]:
    """A validation split that was drawn unasked counts as training: it is not in the data."""
    if trainer.settings.val_fraction and "val_fraction" not in trainer.job.typed:
        return np.where(images.splits == 1, 0, images.splits)
    return images.splits


def _thumbnails(images: Images) -> torch.Tensor:
    parts = [(numbers, thumbnails(inputs)) for numbers, inputs in images.inputs(range(len(images)))]
    if sum(len(numbers) for numbers, _ in parts) < len(images):
        raise UserError(
            "Some images can no longer be read.\nRun `ringdance data check` on the data, and retry."
        )
    return torch.cat([pixels for _, pixels in parts])


def _typical(images: Images, logits: torch.Tensor) -> dict[str, int]:
    if images.targets.ndim == 2:
        return {}
    sureness = logits.log_softmax(1).gather(1, images.targets[:, None])[:, 0]
    labels = images.targets.tolist()
    return {images.classes[labels[image]]: image for image in sureness.argsort().tolist()}

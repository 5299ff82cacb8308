"""Changing a data set's splits and labels, whether its images are in memory or on disk."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import renumber, used_classes
from ringdance.data.files.file_list import FileData
from ringdance.data.images import ImageData
from ringdance.data.order import Draw, sample_hashes
from ringdance.utils import UserError

Data = ImageData | FileData
AnyData = TypeVar("AnyData", bound=Data)


def held_out(labels: NDArray[np.integer], fraction: float, seed: int) -> NDArray[np.bool_]:
    """`fraction` of each class, rounded. A class of two or more has an image on either side."""
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(counts * fraction), 1), counts - 1)
    shuffled = np.lexsort((sample_hashes(seed, 0, Draw.HOLD_OUT, len(labels)), labels))
    ends = np.cumsum(counts) - counts + wanted.astype(np.int64)
    chosen = np.empty(len(labels), bool)
    chosen[shuffled] = np.arange(len(labels)) < np.repeat(ends, counts)
    return chosen


def hold_out(data: AnyData, fraction: float, seed: int) -> AnyData:
    """Validate on a part of the training images, in place of any validation split."""
    chosen = held_out(np.asarray(data.train.labels), fraction, seed)
    if not chosen.any():
        raise UserError(
            "No class has two images, so none can be held out for validation.\n"
            "Add images, or name validation images with --val-dir."
        )
    note = f"{chosen.sum():,} images are held out for validation (--val-fraction {fraction:g})"
    splits = {"train": data.train.select(~chosen), "val": data.train.select(chosen)}
    return replace(data, **splits, notes=(*data.notes, note))  # type: ignore[arg-type]


def validation_only(data: AnyData) -> AnyData:
    """Without training images. If there are no others, they are the ones to validate on."""
    val = data.val if len(data.val) else data.train
    nothing = data.train.select(np.zeros(len(data.train), bool))
    return replace(data, train=nothing, val=val)  # type: ignore[arg-type]


def classes_with_images(data: Data) -> set[str]:
    splits = (data.train, data.val)
    return {name for split in splits for name in used_classes(split.labels, data.classes)}


def with_classes(data: AnyData, classes: list[str]) -> AnyData:
    """Numbered by another map, which holds all of `classes_with_images`."""
    if classes == data.classes:
        return data
    train, val = (
        split.with_labels(renumber(split.labels, data.classes, classes))
        for split in (data.train, data.val)
    )
    return replace(data, classes=classes, train=train, val=val)  # type: ignore[arg-type]

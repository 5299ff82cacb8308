"""Data whose validation and test images may have other classes than its training images.

The run's classes are then the training classes alone. The other splits' labels only tell which of
their images belong together.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import used_classes
from ringdance.data.order import Draw, sample_hashes
from ringdance.data.splits import (
    TEST,
    VALIDATION,
    AnyData,
    Data,
    Samples,
    class_counts,
    host_labels,
    with_classes,
)
from ringdance.utils import UserError

_LEAST_CLASSES = 2


def held_out_classes(data: Data, fraction: float, seed: int, draw: Draw) -> NDArray[np.bool_]:
    """Choose all training images of `fraction` of the classes that have two images or more."""
    if data.train.groups is not None:
        raise UserError(
            "--open-set holds out whole classes, and --group-column whole groups.\n"
            "Leave out --group-column, or give each image its split with --split-column."
        )
    counts = class_counts(data, data.train)
    # By their order among the training classes, which the other splits' classes do not change.
    candidates, class_count = np.flatnonzero(counts > 1), int(np.count_nonzero(counts))
    wanted = max(_LEAST_CLASSES, round(fraction * len(candidates)))
    if wanted > min(len(candidates), class_count - _LEAST_CLASSES):
        raise UserError(
            f"--open-set would hold out {wanted:,} classes of two images or more, and keep at "
            f"least {_LEAST_CLASSES} for training. The data has {class_count:,} "
            f"classes left, {len(candidates):,} of them that large.\n"
            "Add images, lower the fraction, or name validation images with --val-dir."
        )
    chosen = candidates[np.argsort(sample_hashes(seed, 0, draw, len(candidates)))[:wanted]]
    return np.isin(host_labels(data.train), chosen)


def training_part(data: AnyData) -> AnyData:
    """Return the training images alone, with only the classes that they have."""
    val, test = (split.select(np.zeros(len(split), bool)) for split in (data.val, data.test))
    part = replace(data, val=val, test=test)
    if data.name == "synthetic":  # Its number of classes is asked for, however few have an image.
        return part
    return with_classes(part, used_classes(host_labels(data.train), data.classes))


def with_other_splits(part: AnyData, data: AnyData) -> AnyData:
    """Give the `training_part` of `data` the other splits again."""
    return replace(part, val=data.val, test=data.test)


def search_notes(data: Data, false_accept_rates: tuple[float, ...]) -> tuple[str, ...]:
    """Describe the splits that are searched. Raises `UserError` if one cannot be scored."""
    notes: list[str] = []
    for name, split in ((VALIDATION, data.val), (TEST, data.test)):
        if len(split):
            notes += _notes_on(split, name, data, false_accept_rates)
    return tuple(notes)


def _notes_on(split: Samples, name: str, data: Data, rates: tuple[float, ...]) -> list[str]:
    counts = class_counts(data, split)
    sizes = counts[counts > 0]
    if len(sizes) < _LEAST_CLASSES or sizes.max() < 2:
        cause = "all have the same class" if len(sizes) == 1 else "each has a class of its own"
        raise UserError(
            f"--open-set searches the {len(split):,} {name} images for others of the same class, "
            f"and {cause}.\nGive that split two classes or more, and some class two images."
        )
    described = f"the {name} images have {len(sizes):,} classes"
    if len(data.train):
        seen = np.count_nonzero(class_counts(data, data.train)[counts > 0])
        described += f", of which training has {f'{seen:,}' if seen else 'none'}"
    notes = [f"{described}; they are scored by searching among themselves"]
    lone = np.count_nonzero(sizes == 1)
    if lone:
        notes.append(f"{lone:,} {name} image(s) have no match, and can only be found by mistake")
    false_pairs = (len(split) ** 2 - int(np.square(sizes).sum())) // 2
    too_low = [f"{rate:g}" for rate in rates if rate * false_pairs < 1]
    if too_low:
        notes.append(
            f"the {name} images make only {false_pairs:,} pairs that do not match, so the false "
            f"accept rate {' and '.join(too_low)} is measured as if it were 0"
        )
    return notes

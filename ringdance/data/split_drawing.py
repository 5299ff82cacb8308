"""Drawing validation and test splits from the training images, and listing them in a file."""

import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileList
from ringdance.data.files.folders import TEST_PICKS_BEST
from ringdance.data.open_set import held_out_classes
from ringdance.data.order import Draw, sample_hashes
from ringdance.data.splits import (
    SPLITS_HEADER,
    AnyData,
    Data,
    Samples,
    class_counts,
    held_out,
    host_labels,
)
from ringdance.utils import UserError, some_of

_ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class SplitFile:
    """The content of splits.csv. `images` has each split's files, or else its samples' numbers."""

    images: dict[str, FileList | NDArray[np.intp]]

    def write(self, file: BinaryIO) -> None:
        """Write the header, and a row for each image."""
        file.write(SPLITS_HEADER)
        rows = self._rows()
        while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(part)
            file.write(text.getvalue().encode(errors="surrogateescape"))

    def _rows(self) -> Iterator[tuple[object, str]]:
        for split, images in self.images.items():
            paths = images.paths() if isinstance(images, FileList) else images.tolist()
            yield from zip(paths, itertools.repeat(split))


def draw_splits(
    data: AnyData,
    val_fraction: float | None,
    test_fraction: float | None,
    seed: int,
    whole_classes: bool = False,
) -> tuple[AnyData, SplitFile | None]:
    """Hold out these fractions of the training images. Without either, nothing changes.

    The test split is drawn first, so that it is the same whatever `val_fraction` is. With
    `whole_classes`, the fractions are of the classes, and no class is in two splits.
    """
    if not (val_fraction or test_fraction):
        return data, None
    if val_fraction and data.val_is_test and not len(data.test):
        notes = tuple(note for note in data.notes if note != TEST_PICKS_BEST)
        data = replace(data, test=data.val, notes=notes)
    _check_fractions(data, val_fraction or 0, test_fraction or 0)
    numbers = {"train": np.arange(len(data.train))}
    wanted = [("test", test_fraction, 1.0), ("val", val_fraction, 1 - (test_fraction or 0))]
    for name, fraction, share_left in wanted:
        if fraction:
            chosen = _choose(data, name, fraction / share_left, seed, whole_classes)
            numbers[name], numbers["train"] = numbers["train"][chosen], numbers["train"][~chosen]
            data = _moved(data, chosen, name, fraction, whole_classes)
    return data, _split_file(data, numbers)


def hold_out(data: AnyData, fraction: float, seed: int) -> AnyData:
    """Validate on a part of the training images, in place of any validation split."""
    return draw_splits(data, fraction, None, seed)[0]


def _check_fractions(data: Data, val_fraction: float, test_fraction: float) -> None:
    if test_fraction and len(data.test):
        raise UserError(
            f"--test-fraction draws a test split, and the data has one of {len(data.test):,} "
            "images.\nLeave it out, or name the training images alone as DATA."
        )
    if val_fraction + test_fraction >= 1:
        raise UserError(
            f"--test-fraction {test_fraction:g} and --val-fraction {val_fraction:g} leave no "
            "training images.\nLower them."
        )


def _choose(
    data: Data, name: str, fraction: float, seed: int, whole_classes: bool
) -> NDArray[np.bool_]:
    draw = Draw.HOLD_OUT if name == "val" else Draw.HOLD_OUT_TEST
    if whole_classes:
        return held_out_classes(data, fraction, seed, draw)
    if data.train.groups is None and data.label_sets is None:
        chosen = held_out(host_labels(data.train), fraction, seed, draw)
    else:
        chosen = _held_out_groups(data, fraction, seed, draw)
    if not chosen.any():
        raise _nothing_to_hold_out(data, name)
    return chosen


def _held_out_groups(data: Data, fraction: float, seed: int, draw: Draw) -> NDArray[np.bool_]:
    """Without groups, each image is a group of its own."""
    from scipy import sparse

    from ringdance.data.stratifying import choose_groups

    labels, groups = host_labels(data.train), data.train.groups
    if groups is None:
        groups = np.arange(len(labels), dtype=np.int32)
    else:
        is_used = np.bincount(groups) > 0
        groups = (np.cumsum(is_used, dtype=np.int32) - 1)[groups]
    group_of_label, classes = groups, labels
    if data.label_sets is not None:
        samples, classes = data.label_sets.pairs(labels)
        group_of_label = groups[samples]
    # One more class holds all images. It keeps the split's size right, and unlabelled images in.
    everything = np.full(len(groups), len(data.classes), np.int32)
    places = np.concatenate([group_of_label, groups]), np.concatenate([classes, everything])
    counts = sparse.coo_array((np.ones(len(places[0]), np.int32), places)).tocsr()
    keys = sample_hashes(seed, 0, draw, counts.shape[0])
    return choose_groups(counts, fraction, keys)[groups]


def _nothing_to_hold_out(data: Data, name: str) -> UserError:
    purpose = "for validation" if name == "val" else "as a test split"
    remedy = "name validation images with --val-dir (in Python, val=)"
    if name == "test":
        remedy = "leave out --test-fraction"
    if data.train.groups is None:
        return UserError(
            f"No class has two images, so none can be held out {purpose}.\nAdd images, or {remedy}."
        )
    return UserError(
        f"No group can be held out {purpose}: each is too large for that fraction, or is the only "
        f"one of a class.\nCheck --group-column, raise --{name}-fraction, or {remedy}."
    )


def _moved(
    data: AnyData, chosen: NDArray[np.bool_], name: str, fraction: float, whole_classes: bool
) -> AnyData:
    """The data with the `chosen` training images as its split `name`, and notes on that."""
    held, train = data.train.select(chosen), data.train.select(~chosen)
    purpose = "for validation" if name == "val" else "as a test split"
    note = f"{len(held):,} images are held out {purpose} (--{name}-fraction {fraction:g})"
    if held.groups is not None:
        note += f", in {np.count_nonzero(np.bincount(held.groups)):,} whole groups"
    notes = [f"{note}, in whole classes" if whole_classes else note]
    is_absent = (class_counts(data, held) == 0) & (class_counts(data, train) > 0)
    if is_absent.any() and not whole_classes:
        absent = some_of([data.classes[number] for number in np.flatnonzero(is_absent).tolist()])
        cause = "images" if held.groups is None else "groups"
        notes.append(f"too few {cause} to hold out any {purpose}: {absent}")
    changes: dict[str, Any] = {"train": train, name: held, "notes": (*data.notes, *notes)}
    if name == "val" and data.val_is_test:
        changes["val_is_test"] = False
    return replace(data, **changes)


def _split_file(data: Data, drawn: dict[str, NDArray[np.intp]]) -> SplitFile:
    """Images that are no files, as CIFAR's, are listed by their places in the training set."""
    images: dict[str, FileList | NDArray[np.intp]] = {}
    for name, split in (("train", data.train), ("val", data.val), ("test", data.test)):
        files = files_of(split)
        if files is not None:
            images[name] = files
        elif name in drawn:
            images[name] = drawn[name]
    return SplitFile(images)


def files_of(split: Samples) -> FileList | None:
    """Return a split's files, also if they are decoded into memory. None if it has no files."""
    return split if isinstance(split, FileList) else getattr(split, "files", None)

"""What every source of data offers, and changing its splits and classes."""

from dataclasses import Field, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import numbers_under
from ringdance.data.label_sets import LabelSets
from ringdance.data.order import Draw, sample_hashes

SPLITS_HEADER = b"path,split\n"
"""The first line of a run's splits.csv."""
TRAINING, VALIDATION, TEST = "training", "validation", "test"

SampleNumbers = range | NDArray[np.int64]


class Samples(Protocol):
    """One split of the data."""

    def __len__(self) -> int: ...

    @property
    def labels(self) -> Any:
        """The number of each sample's class or set of classes, as an array or a tensor."""

    @property
    def groups(self) -> NDArray[np.int32] | None:
        """The number of each sample's subject, if the data names subjects."""

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return the samples for which `keep` is true."""

    def renumbered(self, old: list[str], new: list[str]) -> Self:
        """Return the samples with the numbers that their classes `old` have among `new`."""


class Data(Protocol):
    """A run's data: `ImageData` in memory, `FileData` on disk, or a user's `DatasetData`.

    Each is a frozen dataclass. Any split may be empty.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def name(self) -> str:
        """What the setting `dataset` stores."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def train(self) -> Samples: ...

    @property
    def val(self) -> Samples: ...

    @property
    def test(self) -> Samples: ...

    @property
    def label_sets(self) -> LabelSets | None:
        """In multi-label data, the sets of classes that the samples' labels number."""

    @property
    def val_is_test(self) -> bool:
        """Whether the data's test split stands in for a validation split that it lacks."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the run's opening lines tell the user."""

    @property
    def digest(self) -> str:
        """Tells other training samples from these. It is empty for data that never changes."""

    @property
    def decoded_size(self) -> int | None:
        """The side of all images, if they are held in memory."""

    @property
    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The mean and the standard deviation of each channel, if they are known."""

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape of all samples, if they are float tensors that need no preprocessing."""


AnyData = TypeVar("AnyData", bound=Data)


def named_splits(data: Data) -> dict[str, Samples]:
    """Return the three splits by the names that messages use."""
    return {TRAINING: data.train, VALIDATION: data.val, TEST: data.test}


def held_out(
    labels: NDArray[np.integer], fraction: float, seed: int, draw: Draw = Draw.HOLD_OUT
) -> NDArray[np.bool_]:
    """`fraction` of each class, rounded. A class of two or more has an image on either side."""
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(counts * fraction), 1), counts - 1)
    shuffled = np.argsort(sample_hashes(seed, 0, draw, len(labels)))
    shuffled = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ends = np.cumsum(counts) - counts + wanted.astype(np.int64)
    chosen = np.empty(len(labels), bool)
    chosen[shuffled] = np.arange(len(labels)) < np.repeat(ends, counts)
    return chosen


def validation_only(data: AnyData) -> AnyData:
    """Without training images. If there are no others, they are the ones to validate on."""
    val = data.val if len(data.val) else data.train
    nothing = data.train.select(np.zeros(len(data.train), bool))
    return replace(data, train=nothing, val=val)


def without_test(data: AnyData) -> AnyData:
    """Return the data with an empty test split."""
    return replace(data, test=data.test.select(np.zeros(len(data.test), bool)))


def sizes_text(data: Data) -> str:
    """Count the images of each split, and the classes."""
    images = counts_text(len(data.train), len(data.val), len(data.test))
    kind = "" if data.label_sets is None else " (multi-label)"
    return f"{images}, {len(data.classes):,} classes{kind}"


def counts_text(train: int, val: int, test: int) -> str:
    """Put the splits' sizes into words. Validation is named even if it is empty."""
    parts = [f"{val:,} validation"]
    if train:
        parts.insert(0, f"{train:,} training")
    if test:
        parts.append(f"{test:,} test")
    if len(parts) > 1:
        return f"{', '.join(parts[:-1])} and {parts[-1]} images"
    return f"{parts[0]} images"


def classes_with_images(data: Data) -> set[str]:
    """Return the names of the classes that occur in any split."""
    counts = sum(class_counts(data, split) for split in (data.train, data.val, data.test))
    return {data.classes[number] for number in np.flatnonzero(counts).tolist()}


def host_labels(split: Samples) -> NDArray[np.integer]:
    """Return a split's labels as an array, also if they lie on a device."""
    labels = split.labels
    return labels if isinstance(labels, np.ndarray) else labels.numpy(force=True)


def class_counts(data: Data, split: Samples) -> NDArray[np.int64]:
    """Count the images of each class in one of the data's splits."""
    labels = host_labels(split)
    if data.label_sets is None:
        return np.bincount(labels, minlength=len(data.classes))
    return data.label_sets.class_counts(labels, len(data.classes))


def targets_of(data: Data, labels: NDArray[np.integer]) -> NDArray[Any]:
    """Return what a loss compares with: class numbers (N), or 0 and 1 for each class (N x C)."""
    if data.label_sets is None:
        return labels.astype(np.int64)
    return data.label_sets.multi_hot(labels, len(data.classes)).astype(np.float32)


def with_classes(data: AnyData, classes: list[str]) -> AnyData:
    """Numbered by another map, which holds all of `classes_with_images`."""
    if classes == data.classes:
        return data
    if data.label_sets is not None:
        members = numbers_under(data.classes, classes)[data.label_sets.members]
        return replace(data, classes=classes, label_sets=replace(data.label_sets, members=members))
    splits = (data.train, data.val, data.test)
    train, val, test = (split.renumbered(data.classes, classes) for split in splits)
    return replace(data, classes=classes, train=train, val=val, test=test)

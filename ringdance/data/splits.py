"""What every source of data offers, and changing its splits and classes."""

from dataclasses import Field, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import used_classes
from ringdance.data.order import Draw, sample_hashes
from ringdance.utils import UserError


class Samples(Protocol):
    """One split of the data."""

    def __len__(self) -> int: ...

    @property
    def labels(self) -> Any:
        """The class number of each sample, as an array or a tensor."""

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return the samples for which `keep` is true."""

    def renumbered(self, old: list[str], new: list[str]) -> Self:
        """Return the samples with the numbers that their classes `old` have among `new`."""


class Data(Protocol):
    """A run's data: `ImageData` in memory, `FileData` on disk, or a user's `DatasetData`.

    Each is a frozen dataclass. Either split may be empty.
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
            "Add images, or name validation images with --val-dir (in Python, val=)."
        )
    note = f"{chosen.sum():,} images are held out for validation (--val-fraction {fraction:g})"
    splits = {"train": data.train.select(~chosen), "val": data.train.select(chosen)}
    return replace(data, **splits, notes=(*data.notes, note))


def validation_only(data: AnyData) -> AnyData:
    """Without training images. If there are no others, they are the ones to validate on."""
    val = data.val if len(data.val) else data.train
    nothing = data.train.select(np.zeros(len(data.train), bool))
    return replace(data, train=nothing, val=val)


def classes_with_images(data: Data) -> set[str]:
    """Return the names of the classes that occur in either split."""
    splits = (data.train, data.val)
    return {name for split in splits for name in used_classes(split.labels, data.classes)}


def with_classes(data: AnyData, classes: list[str]) -> AnyData:
    """Numbered by another map, which holds all of `classes_with_images`."""
    if classes == data.classes:
        return data
    train, val = (split.renumbered(data.classes, classes) for split in (data.train, data.val))
    return replace(data, classes=classes, train=train, val=val)

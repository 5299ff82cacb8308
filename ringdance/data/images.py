"""A data set that fits in memory."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.files.class_map import renumber
from ringdance.data.files.file_list import FileList
from ringdance.data.label_sets import LabelSets
from ringdance.parallel import Group


@dataclass(frozen=True)
class Split:
    """`images` (M x H x W x 3, uint8) and `labels` (N, int64). Sample i has image i mod M.

    M equals N, except in synthetic data, which repeats a small pool. `files` are those that
    the images were decoded from. Only rank 0 has them.
    """

    images: Tensor
    labels: Tensor
    files: FileList | None = None

    @classmethod
    def empty(cls) -> "Split":
        """Make a split without samples."""
        return cls(torch.empty(0, 0, 0, 3, dtype=torch.uint8), torch.empty(0, dtype=torch.int64))

    @property
    def groups(self) -> NDArray[np.int32] | None:
        """The subject of each sample, if the files name one."""
        return None if self.files is None else self.files.groups

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and the labels of these samples."""
        return self.images.index_select(0, samples % len(self.images)), self.labels[samples]

    def to(self, device: torch.device) -> "Split":
        """Return the split on `device`."""
        files = None if device.type == "meta" else self.files
        return Split(self.images.to(device), self.labels.to(device), files)

    def select(self, keep: NDArray[np.bool_]) -> "Split":
        """Return the samples for which `keep` is true."""
        if keep.all():
            return self
        images, labels = self.take(torch.from_numpy(np.flatnonzero(keep)))
        return Split(images, labels, None if self.files is None else self.files.select(keep))

    def with_labels(self, labels: NDArray[np.int32]) -> "Split":
        """Return the same images with other labels."""
        return replace(self, labels=torch.from_numpy(labels).long())

    def renumbered(self, old: list[str], new: list[str]) -> "Split":
        """Return the samples with the numbers that their classes `old` have among `new`."""
        return self.with_labels(renumber(self.labels, old, new))


@dataclass(frozen=True)
class ImageData:
    """The splits, with the class names and the channel statistics (on a scale of 0 to 1).

    `notes` are for the user. `digest` is of the file list that the images came from.
    `label_sets` and `val_is_test` are as in `FileData`.
    """

    name: str
    classes: list[str]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    train: Split
    val: Split
    notes: tuple[str, ...] = ()
    digest: str = ""
    test: Split = field(default_factory=Split.empty)
    label_sets: LabelSets | None = None
    val_is_test: bool = False

    tensor_shape = None

    @property
    def image_size(self) -> int:
        """The side of the images in pixels."""
        return self.train.images.shape[1]

    @property
    def decoded_size(self) -> int:
        return self.image_size

    @property
    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean, self.std

    def to(self, device: torch.device) -> Self:
        """Return the data on `device`."""
        train, val, test = (split.to(device) for split in (self.train, self.val, self.test))
        return replace(self, train=train, val=val, test=test)


def broadcast_data(data: ImageData | None, group: Group) -> ImageData:
    """Give every rank rank 0's data, so that only rank 0 needs the files."""
    return fill_outline(data, group.broadcast_object(data and data.to(torch.device("meta"))), group)


def fill_outline(data: ImageData | None, outline: ImageData, group: Group) -> ImageData:
    """As `broadcast_data`, once all ranks have the `outline`: the data on the meta device."""
    if data is None:
        train, val, test = map(_unfilled, (outline.train, outline.val, outline.test))
        data = replace(outline, train=train, val=val, test=test)
    for split in filter(len, (data.train, data.val, data.test)):
        group.broadcast_(split.images)
        group.broadcast_(split.labels)
    return data


def _unfilled(outline: Split) -> Split:
    images, labels = (torch.empty_like(t, device="cpu") for t in (outline.images, outline.labels))
    return Split(images, labels)

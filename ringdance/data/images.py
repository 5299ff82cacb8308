"""A data set that fits in memory."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.files.class_map import renumber
from ringdance.parallel import Group


@dataclass(frozen=True)
class Split:
    """`images` (M x H x W x 3, uint8) and `labels` (N, int64). Sample i has image i mod M.

    M equals N, except in synthetic data, which repeats a small pool.
    """

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and the labels of these samples."""
        return self.images.index_select(0, samples % len(self.images)), self.labels[samples]

    def to(self, device: torch.device) -> "Split":
        """Return the split on `device`."""
        return Split(self.images.to(device), self.labels.to(device))

    def select(self, keep: NDArray[np.bool_]) -> "Split":
        """Return the samples for which `keep` is true."""
        return self if keep.all() else Split(*self.take(torch.from_numpy(np.flatnonzero(keep))))

    def with_labels(self, labels: NDArray[np.int32]) -> "Split":
        """Return the same images with other labels."""
        return Split(self.images, torch.from_numpy(labels).long())

    def renumbered(self, old: list[str], new: list[str]) -> "Split":
        """Return the samples with the numbers that their classes `old` have among `new`."""
        return self.with_labels(renumber(self.labels, old, new))


@dataclass(frozen=True)
class ImageData:
    """Both splits, with the class names and the channel statistics (on a scale of 0 to 1).

    `notes` are for the user. `digest` is of the file list that the images came from.
    """

    name: str
    classes: list[str]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    train: Split
    val: Split
    notes: tuple[str, ...] = ()
    digest: str = ""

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
        return replace(self, train=self.train.to(device), val=self.val.to(device))


def broadcast_data(data: ImageData | None, group: Group) -> ImageData:
    """Give every rank rank 0's data, so that only rank 0 needs the files."""
    return fill_outline(data, group.broadcast_object(data and data.to(torch.device("meta"))), group)


def fill_outline(data: ImageData | None, outline: ImageData, group: Group) -> ImageData:
    """As `broadcast_data`, once all ranks have the `outline`: the data on the meta device."""
    if data is None:
        train, val = (
            Split(*(torch.empty_like(t, device="cpu") for t in (split.images, split.labels)))
            for split in (outline.train, outline.val)
        )
        data = replace(outline, train=train, val=val)
    for split in filter(len, (data.train, data.val)):
        group.broadcast_(split.images)
        group.broadcast_(split.labels)
    return data

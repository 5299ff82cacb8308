"""A data set that fits in memory."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from parallel import Group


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
        return self.images.index_select(0, samples % len(self.images)), self.labels[samples]

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class ImageData:
    """Both splits, with the class names and the channel statistics (on a scale of 0 to 1)."""

    name: str
    classes: list[str]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    train: Split
    val: Split

    @property
    def image_size(self) -> int:
        return self.train.images.shape[1]

    def to(self, device: torch.device) -> Self:
        return replace(self, train=self.train.to(device), val=self.val.to(device))


def broadcast_data(data: ImageData | None, group: Group) -> ImageData:
    """Give every rank rank 0's data, so that only rank 0 needs the files."""
    outline = group.broadcast_object(data and data.to(torch.device("meta")))
    if data is None:
        train, val = (
            Split(*(torch.empty_like(t, device="cpu") for t in (split.images, split.labels)))
            for split in (outline.train, outline.val)
        )
        data = replace(outline, train=train, val=val)
    for split in (data.train, data.val):
        group.broadcast_(split.images)
        group.broadcast_(split.labels)
    return data

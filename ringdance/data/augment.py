"""Augmentation and preprocessing, a batch at a time, on the device that holds the images."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringdance.data.order import Draw, sample_integers


@dataclass(frozen=True)
class Augmentation:
    """A random crop of the padded image, then a mirror.

    An `alternating` flip gives each image a random side once, and the other side in every second
    epoch. No image then repeats its view in consecutive epochs, which helps short runs.
    """

    crop_padding: int
    padding_mode: Literal["zeros", "reflect"]
    flip: Literal["random", "alternating", "none"]

    def draw(self, seed: int, epoch: int, count: int) -> Tensor:
        """For each sample (count x 3): its shift in rows, in columns, and 1 if it is mirrored."""
        rows, columns = (
            sample_integers(seed, epoch, draw, count, 2 * self.crop_padding + 1) - self.crop_padding
            for draw in (Draw.CROP_ROW, Draw.CROP_COLUMN)
        )
        if self.flip == "alternating":
            mirrored = sample_integers(seed, 0, Draw.FLIP, count, 2) ^ (epoch % 2)
        else:
            mirrored = sample_integers(seed, epoch, Draw.FLIP, count, 1 + (self.flip == "random"))
        return torch.from_numpy(np.stack([rows, columns, mirrored], axis=1))

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """`images` (N x S x S x 3), each shifted and mirrored as its row of `draws` says."""
        count, size = images.shape[:2]
        line = torch.arange(size, device=images.device)
        rows = line + draws[:, 0:1]
        columns = torch.where(draws[:, 2:3] == 1, size - 1 - line, line) + draws[:, 1:2]
        source_rows, source_columns = (
            size - 1 - (size - 1 - at.abs()).abs() for at in (rows, columns)
        )
        first_rows = torch.arange(count, device=images.device)[:, None] * size
        pixels = ((first_rows + source_rows) * size)[:, :, None] + source_columns[:, None, :]
        result = images.reshape(-1, 3).index_select(0, pixels.view(-1)).view(images.shape)
        if self.padding_mode == "zeros":
            inside = (rows == source_rows)[:, :, None] & (columns == source_columns)[:, None, :]
            result.mul_(inside[..., None])
        return result


@dataclass(frozen=True)
class Preprocessing:
    """What turns an RGB image into the network's input. It is stored with the weights."""

    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def describe(self) -> dict[str, Any]:
        return {
            "image_size": self.image_size,
            "resize": self.image_size,
            "crop": self.image_size,
            "interpolation": "bilinear",
            "antialias": True,
            "mean": list(self.mean),
            "std": list(self.std),
        }


class Preprocessor:
    """Applies a `Preprocessing` on one device."""

    def __init__(self, steps: Preprocessing, dtype: torch.dtype, device: torch.device) -> None:
        self._size = steps.image_size
        # Repeated along a row of pixels: arithmetic over three values at a time is slow.
        self._mean, self._std = (
            (torch.tensor(values, dtype=dtype, device=device) * 255).repeat(self._size)
            for values in (steps.mean, steps.std)
        )

    def __call__(self, images: Tensor) -> Tensor:
        """N x H x W x 3 bytes become N x 3 x S x S numbers, in channels-last memory."""
        inputs = images.to(self._mean.dtype)
        if inputs.shape[1:3] != (self._size, self._size):
            planes = inputs.permute(0, 3, 1, 2)
            planes = F.interpolate(planes, self._size, mode="bilinear", antialias=True)
            inputs = planes.permute(0, 2, 3, 1).contiguous()
        inputs.flatten(2).sub_(self._mean).div_(self._std)
        return inputs.permute(0, 3, 1, 2)

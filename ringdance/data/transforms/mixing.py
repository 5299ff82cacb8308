"""Augmentation of normalised inputs on the device: erasing, cutout, mixup and CutMix."""

import math
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.order import Draw, hashes_at, integers_at
from ringdance.data.uploads import Uploader

_ERASED_AREA, _ERASED_RATIO = (0.02, 0.33), (0.3, 3.3)
_ATTEMPTS = 10


@dataclass(frozen=True)
class Mixing:
    """With both alphas above 0, each step takes mixup or CutMix at even odds."""

    erase_prob: float = 0
    mixup_alpha: float = 0
    cutmix_alpha: float = 0
    cutout: int = 0

    def erase_(
        self,
        inputs: Tensor,
        seed: int,
        epoch: int,
        views: NDArray[np.int64],
        uploader: Uploader | None = None,
    ) -> None:
        """Set a box of some of `inputs` (N x 3 x H x W) to the mean colour."""
        if self.cutout:
            self._cut_out_(inputs, seed, epoch, views, uploader or Uploader(inputs.device))
        if not self.erase_prob:
            return
        keys = hashes_at(seed, epoch, Draw.ERASE, views)
        height, width = inputs.shape[-2:]
        for row in np.flatnonzero(keys / 2.0**64 < self.erase_prob):
            rows, columns = erased_box(height, Random(int(keys[row])), width)
            inputs[row, :, rows, columns] = 0

    def _cut_out_(
        self, inputs: Tensor, seed: int, epoch: int, views: NDArray[np.int64], uploader: Uploader
    ) -> None:
        height, width = inputs.shape[-2:]
        # The square lies wholly inside.
        tops = integers_at(seed, epoch, Draw.CUTOUT_ROW, views, height - self.cutout + 1)
        lefts = integers_at(seed, epoch, Draw.CUTOUT_COLUMN, views, width - self.cutout + 1)
        corners = torch.from_numpy(np.stack([tops, lefts]))
        offsets = torch.arange(max(height, width)) - corners[..., None]
        rows, columns = uploader.upload((offsets >= 0) & (offsets < self.cutout))
        inputs.masked_fill_(rows[:, None, :height, None] & columns[:, None, None, :width], 0)

    def mix_(self, inputs: Tensor, seed: int, epoch: int, step: int) -> float:
        """Mix each input with the one before it. Returns the share that is still its own."""
        if not (self.mixup_alpha or self.cutmix_alpha):
            return 1.0
        random = Random(int(hashes_at(seed, epoch, Draw.MIX, np.array([step]))[0]))
        if not self.cutmix_alpha or (self.mixup_alpha and random.random() < 0.5):
            share = random.betavariate(self.mixup_alpha, self.mixup_alpha)
            inputs.lerp_(inputs.roll(1, 0), 1 - share)
            return share
        height, width = inputs.shape[-2:]
        side_share = math.sqrt(1 - random.betavariate(self.cutmix_alpha, self.cutmix_alpha))
        rows = _around_random_centre(height, side_share, random)
        columns = _around_random_centre(width, side_share, random)
        patch = inputs[:, :, rows, columns]
        patch.copy_(patch.roll(1, 0))
        return 1 - patch.shape[2] * patch.shape[3] / (height * width)


def _around_random_centre(size: int, share: float, random: Random) -> slice:
    half, centre = int(size * share / 2), int(random.random() * size)
    return slice(max(0, centre - half), centre + half)


def erased_box(size: int, random: Random, image_width: int | None = None) -> tuple[slice, slice]:
    """Rows and columns of an image that is `size` high, of RandomErasing's distribution.

    An image that is not square gets the box of a square one, stretched with it. Otherwise few
    boxes would fit into a strip.
    """
    image_width = image_width or size
    (least, most), (flattest, tallest) = _ERASED_AREA, _ERASED_RATIO
    for _ in range(_ATTEMPTS):
        area = size * image_width * (least + (most - least) * random.random())
        ratio = flattest * (tallest / flattest) ** random.random() * (size / image_width)
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if height < size and width < image_width:
            top = int(random.random() * (size - height + 1))
            left = int(random.random() * (image_width - width + 1))
            return slice(top, top + height), slice(left, left + width)
    return slice(0), slice(0)

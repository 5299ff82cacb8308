"""Random brightness and contrast of normalised inputs, on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.order import Draw, hashes_at
from ringdance.data.uploads import Uploader


@dataclass(frozen=True)
class Jitter:
    """An input x becomes (x + b) * (1 + c), with |b| up to `brightness` and |c| to `contrast`."""

    brightness: float = 0
    contrast: float = 0

    def apply_(
        self,
        inputs: Tensor,
        seed: int,
        epoch: int,
        views: NDArray[np.int64],
        uploader: Uploader | None = None,
    ) -> None:
        """Change each of `inputs` (N x C x H x W) by the numbers that are drawn for its view."""
        if not (self.brightness or self.contrast):
            return
        signed = [
            hashes_at(seed, epoch, draw, views) / 2.0**63 - 1
            for draw in (Draw.BRIGHTNESS, Draw.CONTRAST)
        ]
        drawn = np.stack([self.brightness * signed[0], 1 + self.contrast * signed[1]])
        on_host = torch.from_numpy(drawn).to(inputs.dtype)
        shifts, factors = (uploader or Uploader(inputs.device)).upload(on_host)[
            ..., None, None, None
        ]
        inputs.add_(shifts).mul_(factors)

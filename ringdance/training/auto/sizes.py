"""The image sizes among which --recipe auto may choose."""

import torch
from torch import nn

from ringdance import models
from ringdance.config.settings import Overrides, Settings
from ringdance.data.splits import Data

_SHARES_OF_SIDE = (1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25)
_LEAST_SIDE, _LARGEST_SIDE = 56, 224
_LARGEST_SIDE_OF_SMALL = 112  # Enlarging images of up to 64 pixels any further shows no more.


def possible_sides(
    settings: Settings, typed: Overrides, data: Data, weights: models.Weights | None
) -> list[int]:
    """Return the sides that the network and its `weights` take, the largest first.

    `settings` have the size that was typed, or else that of the weights.
    """
    is_given = typed.keys() & {"image_size", "image_width", "val_resize"} or settings.image_width
    if is_given or models.architecture(settings.arch).custom:
        return [settings.image_size]
    largest = _LARGEST_SIDE_OF_SMALL if data.decoded_size else _LARGEST_SIDE
    largest = min(largest, settings.image_size)
    patch, least = _patch_side(settings), min(largest, _LEAST_SIDE)
    sides = {patch * max(1, round(max(least, largest * s) / patch)) for s in _SHARES_OF_SIDE}
    taken = [side for side in sorted(sides, reverse=True) if _takes(settings, weights, side)]
    return taken or [settings.image_size]


def _patch_side(settings: Settings) -> int:
    model = models.create_meta_model(settings.arch, 2, settings.stem, settings.input_size)
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    return first.stride[0] if first else 1


def _takes(settings: Settings, weights: models.Weights | None, side: int) -> bool:
    if side == settings.image_size:
        return True
    try:
        if weights:
            models.fit_weights(weights, settings.arch, [settings.stem], side)
        model = models.create_meta_model(settings.arch, 2, settings.stem, side)
        model.eval()(torch.empty(1, 3, side, side, device="meta"))
    except (models.ModelError, AssertionError, RuntimeError, ValueError):
        return False
    return True

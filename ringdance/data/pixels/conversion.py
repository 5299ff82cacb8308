"""The images that a user's code returns, as RGB bytes."""

import numpy as np
import torch
from PIL import Image

from ringdance.data.pixels.bands import Bands
from ringdance.data.pixels.decoding import Decoding, Pixels, to_rgb

_CHANNEL_COUNTS = (1, 2, 3, 4)  # Grey and colour, each without and with transparency.
ACCEPTED_IMAGES = "a PIL image, or a uint8 array or tensor of H x W, H x W x C or C x H x W"


def describe_value(value: object) -> str:
    """Name a value's type for an error, with the shape if it is an array or a tensor."""
    if isinstance(value, np.ndarray | torch.Tensor):
        kind = "an array" if isinstance(value, np.ndarray) else "a tensor"
        return f"{kind} of {str(value.dtype).removeprefix('torch.')} and shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"


def as_pixels(image: object, decoding: Decoding | None = None) -> Pixels | None:
    """Convert one of `ACCEPTED_IMAGES` as a file would be. Returns None for anything else.

    Without `decoding`, a PIL image of more than 8 bits is scaled as under its version 1.
    """
    if isinstance(image, Image.Image):
        if not (image.width and image.height):
            return None
        if decoding and decoding.version >= 2 and image.mode.startswith(("I", "F")):
            image = Bands(np.atleast_3d(np.asarray(image))).to_image(decoding.pixel_range)
        return np.asarray(to_rgb(image))
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        return _of_bytes(image.numpy(force=True), usually_channels_first=True)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        return _of_bytes(image, usually_channels_first=False)
    return None


def _of_bytes(values: Pixels, usually_channels_first: bool) -> Pixels | None:
    if values.ndim not in (2, 3) or not values.size:
        return None
    if values.ndim == 2:
        return values[:, :, None].repeat(3, axis=2)
    fits_first, fits_last = (values.shape[axis] in _CHANNEL_COUNTS for axis in (0, 2))
    if fits_first and (usually_channels_first or not fits_last):
        values = values.transpose(1, 2, 0)
    elif not fits_last:
        return None
    if values.shape[2] == 1:
        return values.repeat(3, axis=2)
    if values.shape[2] == 3:
        return values
    return np.asarray(to_rgb(Image.fromarray(values)))

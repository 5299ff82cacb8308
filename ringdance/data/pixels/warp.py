"""A random affine warp, which turns, shears and stretches an image about its centre."""

from random import Random

import numpy as np
from PIL import Image

from ringdance.data.pixels.decoding import Pixels


def random_warp(pixels: Pixels, strength: float, random: Random) -> Pixels:
    """Warp by the identity matrix with up to `strength` added to or taken from each entry."""
    height, width, _ = pixels.shape
    matrix = np.eye(2) + [[random.uniform(-strength, strength) for _ in "xy"] for _ in "xy"]
    # The edges are continued as far as a corner can move, since no one colour suits all images.
    border = int(strength * (height + width) / 2) + 1
    padded = np.pad(pixels, ((border, border), (border, border), (0, 0)), "edge")
    centre = np.array([width, height]) / 2
    coefficients = np.column_stack([matrix, centre + border - matrix @ centre]).flatten().tolist()
    warped = Image.fromarray(padded).transform(
        (width, height), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )
    return np.asarray(warped)

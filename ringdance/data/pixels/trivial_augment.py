"""TrivialAugment Wide (Mueller and Hutter, 2021): one random operation at a random strength.

torchvision's class draws from torch's global generator, and would cost each worker torch's import.
"""

import math
from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ringdance.data.pixels.decoding import Pixels

_STRENGTHS = 31
_BILINEAR = Image.Resampling.BILINEAR


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BILINEAR)


# Each takes a signed strength from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, by: _affine(image, 1, 0.99 * by, 0, 0, 1, 0),
    "ShearY": lambda image, by: _affine(image, 1, 0, 0, 0.99 * by, 1, 0),
    "TranslateX": lambda image, by: image.rotate(0, translate=(int(32 * by), 0)),
    "TranslateY": lambda image, by: image.rotate(0, translate=(0, int(32 * by))),
    "Rotate": lambda image, by: image.rotate(135 * by, _BILINEAR),
    "Brightness": lambda image, by: ImageEnhance.Brightness(image).enhance(1 + 0.99 * by),
    "Color": lambda image, by: ImageEnhance.Color(image).enhance(1 + 0.99 * by),
    "Contrast": lambda image, by: ImageEnhance.Contrast(image).enhance(1 + 0.99 * by),
    "Sharpness": lambda image, by: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * by),
    "Posterize": lambda image, by: ImageOps.posterize(image, 8 - round(6 * abs(by))),
    "Solarize": lambda image, by: ImageOps.solarize(image, math.ceil(255 * (1 - abs(by)))),
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
}


def trivial_augment(pixels: Pixels, random: Random) -> Pixels:
    """Apply one operation, whose kind and strength are drawn from `random`."""
    operation = list(OPERATIONS.values())[int(random.random() * len(OPERATIONS))]
    strength = int(random.random() * _STRENGTHS) / (_STRENGTHS - 1)
    sign = 1 if random.random() < 0.5 else -1
    return np.asarray(operation(Image.fromarray(pixels), sign * strength))

"""Antialiased resizing of a box, by SIMD code where the platform has the package for it."""

import math
from typing import Literal

import numpy as np
from PIL import Image

from ringdance.data.pixels.crops import Box
from ringdance.data.pixels.decoding import Picture, Pixels

try:
    import cykooz_resizer as simd
except ImportError:
    simd = None

Interpolation = Literal["bilinear", "bicubic"]
Size = tuple[int, int]
"""Width and height."""

_FILTER_RADIUS = 2
# Colour is stored at half size and interpolated, so a JPEG's last rows depend on the next ones.
_SPARE_ROWS = 4


def decode_box(picture: Picture, box: Box, size: Size, interpolation: Interpolation) -> Pixels:
    """`box` of the picture at `size`, from no more pixels than that needs."""
    shrinks = box.width / size[0], box.height / size[1]
    rows = math.ceil(box.bottom + (_FILTER_RADIUS + _SPARE_ROWS) * max(1, *shrinks))
    pixels, factor = picture.decode(min(shrinks), rows)
    return resize_box(pixels, Box(*(edge / factor for edge in box)), size, interpolation)


def resize_box(pixels: Pixels, box: Box, size: Size, interpolation: Interpolation) -> Pixels:
    """As Pillow's `resize` with a box: near its edges the filter sees the pixels outside."""
    reach = math.ceil(_FILTER_RADIUS * max(1, box.width / size[0], box.height / size[1]))
    left, top = max(0, int(box.left) - reach), max(0, int(box.top) - reach)
    near = pixels[top : math.ceil(box.bottom) + reach, left : math.ceil(box.right) + reach]
    height, width = near.shape[:2]
    box = Box(
        box.left - left, box.top - top, min(box.right - left, width), min(box.bottom - top, height)
    )
    if box == (0, 0, *size) == (0, 0, width, height):
        return near
    return (_by_simd if simd else _by_pillow)(near, box, size, interpolation)


def _by_pillow(pixels: Pixels, box: Box, size: Size, interpolation: Interpolation) -> Pixels:
    resampling = Image.Resampling[interpolation.upper()]
    return np.asarray(Image.fromarray(pixels).resize(size, resampling, box))


def _by_simd(pixels: Pixels, box: Box, size: Size, interpolation: Interpolation) -> Pixels:
    kind = simd.FilterType.bilinear if interpolation == "bilinear" else simd.FilterType.catmull_rom
    # A hair less, since the package refuses a sum that rounds past the edge.
    crop = simd.CropBox(box.left, box.top, box.width - 1e-9, box.height - 1e-9)
    source = simd.ImageData(pixels.shape[1], pixels.shape[0], simd.PixelType.U8x3, pixels.tobytes())
    result = simd.ImageData(*size, simd.PixelType.U8x3)
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(kind), crop_box=crop)
    simd.Resizer().resize(source, result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], 3)

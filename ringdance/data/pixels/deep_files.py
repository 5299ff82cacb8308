"""PNG, PNM and JPEG 2000 of more than 8 bits, whose values Pillow would cut or rescale."""

import functools
import logging
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from ringdance.data.pixels.bands import BandFile, Bands, at_full_scale, describe_depth, is_opacity

_PNG_BITS_AT = 24
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_CODESTREAM_BITS_AT = 42


@functools.cache
def quiet_codecs() -> ModuleType:
    """Import imagecodecs. Neither it nor tifffile then prints its remarks on odd metadata."""
    import imagecodecs

    for name in ("imagecodecs", "tifffile"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    return imagecodecs


def open_deep_file(image: ImageFile.ImageFile, content: bytes) -> BandFile | None:
    """`image` has the header of `content`. Returns None for a file that Pillow reads rightly."""
    if image.format == "PNG":
        return _png(image, content)
    if image.format == "PPM":
        return _pnm(image, content)
    if image.format == "JPEG2000":
        return _jpeg_2000(image, content)
    return None


def _png(image: ImageFile.ImageFile, content: bytes) -> BandFile | None:
    if content[_PNG_BITS_AT] != 16:
        return None
    return BandFile(image.size, "16-bit", lambda: _bands(quiet_codecs().png_decode(content), 16))


def _jpeg_2000(image: ImageFile.ImageFile, content: bytes) -> BandFile | None:
    start = content.find(_CODESTREAM_START)
    if start < 0:
        return None
    is_signed, bits_less_one = divmod(content[start + _CODESTREAM_BITS_AT], 128)
    bits = bits_less_one + 1
    if bits <= 8 or image.mode == "CMYK":
        return None

    def read() -> Bands:
        bands = _bands(quiet_codecs().jpeg2k_decode(content, planar=False), bits)
        if bands.alpha is None or is_opacity(bands.alpha):
            return bands
        return Bands(bands.colours, dropped=1)

    depth = describe_depth("i" if is_signed else "u", bits)
    return BandFile(image.size, depth, read)


def _pnm(image: ImageFile.ImageFile, content: bytes) -> BandFile | None:
    if image.mode == "F":
        return BandFile(image.size, "32-bit float", lambda: _bands(np.asarray(image), 32))
    decoder, _, offset, arguments = image.tile[0]
    # Pillow names the header's largest value only where it would rescale by it.
    largest = 65535 if image.mode == "I" else 255
    if isinstance(arguments, tuple):
        largest = arguments[-1]
    if largest <= 255:
        return None
    shape = (image.height, image.width, len(image.getbands()))

    def read() -> Bands:
        if decoder == "ppm_plain":
            values = np.fromstring(content[offset:], np.uint16, sep=" ")
        else:
            values = np.frombuffer(content, ">u2", (len(content) - offset) // 2, offset)
        if values.size < math.prod(shape):
            raise ValueError("image file is truncated")
        return _bands(values[: math.prod(shape)].reshape(shape), 16)

    return BandFile(image.size, describe_depth("u", largest.bit_length()), read)


def _bands(values: NDArray[Any], bits: int) -> Bands:
    """Grey or colour, each with or without opacity."""
    values = np.atleast_3d(values)
    if values.shape[2] in (2, 4):
        return Bands(values[..., :-1], at_full_scale(values[..., -1], bits))
    return Bands(values)

"""TIFF files, read by tifffile. Import this module only when a TIFF is met."""

import contextlib
import functools
import io
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from ringdance.data.pixels.bands import BandFile, Bands, at_full_scale, describe_depth, is_opacity
from ringdance.data.pixels.deep_files import quiet_codecs
from ringdance.data.pixels.kinds import CAMERA_RAW

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_FIXED_COLOURS = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
_RAW = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_VALUES_FOR_EACH_PIXEL = 4
_VALUES_ALWAYS_ALLOWED = 2**24  # A tile may be larger than its small picture.
_MOST_BANDS_OF_AN_ARRAY = 16


class _NotRead(ValueError):
    """A sound file that gives no pixels."""


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    """The libraries' own errors, such as "unpack requires 4 bytes", tell a user little."""
    try:
        yield
    except (_NotRead, MemoryError, ModuleNotFoundError):
        raise
    except NotImplementedError as error:
        raise _NotRead(f"it is a kind of TIFF that is not read: {error}") from error
    except Exception as error:
        raise ValueError(f"the TIFF file is truncated or damaged: {error}") from error


@_naming_damage()
def open_tiff(content: bytes, max_pixels: int) -> BandFile | None:
    """Read the header. Returns None for colours that only Pillow converts, such as Lab.

    Raises ValueError, with the cause, for a file that gives no pixels.
    """
    quiet_codecs()
    file = tifffile.TiffFile(io.BytesIO(content))
    page = _page(file, 0)
    if page is None:
        raise ValueError("it has no page")
    # Cameras put a thumbnail first, and the sensor's values below it.
    if page.is_dng or page.photometric in _RAW or (page.is_reduced and page.subifds):
        raise _NotRead(CAMERA_RAW.cause)
    following = _page(file, 1)
    if page.is_reduced and following is not None and not following.is_reduced:
        page, following = following, _page(file, 2)
    if _is_for_pillow(page):
        return None
    kind = _check_kind(page)
    shape = _array_shape(page)
    has_further_pages = following is not None and not (following.is_reduced or following.is_mask)
    height, width, band_count = shape or (page.imagelength, page.imagewidth, page.samplesperpixel)
    if width * height <= max_pixels:  # The caller has the message for a picture that is larger.
        _check_value_count(page, width * height * band_count, max_pixels)
    is_deep = _bits(page) > 8 and page.photometric not in _FIXED_COLOURS
    return BandFile(
        (width, height),
        describe_depth(kind, _bits(page)) if is_deep else None,
        functools.partial(_read, page, shape, len(content)),
        orientation=page.tags.valueof("Orientation", 1),
        has_further_bands=band_count > _colour_count(page, band_count),
        has_further_pages=not shape and (has_further_pages or page.imagedepth > 1),
    )


def _page(file: tifffile.TiffFile, number: int) -> TiffPage | None:
    try:
        return file.pages[number].aspage()
    except (IndexError, ValueError):
        return None


def _bits(page: TiffPage) -> int:
    """tifffile widens bands of unequal depth, as in RGB565, to their type."""
    if isinstance(page.bitspersample, tuple) and page.dtype:
        return 8 * page.dtype.itemsize
    return page.bitspersample


def _is_for_pillow(page: TiffPage) -> bool:
    is_decoded_to_rgb = (
        page.compression != COMPRESSION.OJPEG
        and page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
        and page.planarconfig == PLANARCONFIG.CONTIG
    )
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and not is_decoded_to_rgb
    is_lab = page.photometric == PHOTOMETRIC.CIELAB
    if not (is_ycbcr or is_lab):
        return False
    if page.bitspersample != 8 or page.samplesperpixel != 3:
        raise _not_read(f"{page.bitspersample}-bit {_name(page.photometric)} colours")
    return True


def _check_kind(page: TiffPage) -> str:
    """Refuse a sound file of a kind that is not read. Returns numpy's letter for its values."""
    if not (page.imagewidth and page.imagelength):
        raise ValueError("it states no size")
    if page.photometric not in (*_GREY, *_FIXED_COLOURS, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        raise _not_read(f"the colour space {_name(page.photometric)}")
    if page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel < 4:
        raise _not_read("inks other than CMYK")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise _not_read(f"the compression {_name(page.compression)}")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise _not_read(f"{page.bitspersample}-bit values of the type {_name(page.sampleformat)}")
    return page.dtype.kind


def _name(code: int) -> str:
    return str(getattr(code, "name", code))


def _not_read(what: str) -> _NotRead:
    return _NotRead(f"it is a TIFF with {what}, which is not read (save it as grey or RGB)")


def _check_value_count(page: TiffPage, picture_values: int, max_pixels: int) -> None:
    """Bands, slices and tiles take memory too."""
    count = max(picture_values, math.prod(page.shaped), math.prod(page.chunks))
    if count > max(_VALUES_ALWAYS_ALLOWED, _VALUES_FOR_EACH_PIXEL * max_pixels):
        raise _NotRead(
            f"it has {count:,} values, more than {_VALUES_FOR_EACH_PIXEL} times --max-pixels "
            f"{max_pixels:,}"
        )


def _array_shape(page: TiffPage) -> tuple[int, int, int] | None:
    """tifffile and scikit-image store H x W x C as H pages of W x C, unless C is 1, 3 or 4."""
    if page.samplesperpixel > 1 or page.imagewidth > _MOST_BANDS_OF_AN_ARRAY:
        return None
    try:
        height, width, band_count = json.loads(page.shaped_description or "")["shape"]
    except (ValueError, KeyError, TypeError):
        return None
    is_picture = (width, band_count) == page.shape and band_count < min(height, width)
    return (height, width, band_count) if is_picture else None


def _colour_count(page: TiffPage, band_count: int) -> int:
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return 4
    # GDAL marks as grey all that is not 8-bit RGB.
    return 3 if band_count >= 3 and page.photometric != PHOTOMETRIC.PALETTE else 1


@_naming_damage()
def _read(page: TiffPage, array_shape: tuple[int, int, int] | None, file_bytes: int) -> Bands:
    values = _values(page, array_shape, file_bytes)
    count, bits = _colour_count(page, values.shape[2]), _bits(page)
    colours, further = _colours(page, values[..., :count]), values[..., count:]
    bands = Bands(colours, dropped=further.shape[2])
    marks = page.extrasamples[-further.shape[2] :] if further.size else ()
    if marks and marks[0] in _ALPHAS:
        alpha = at_full_scale(further[..., 0], bits)
        if marks[0] == EXTRASAMPLE.ASSOCALPHA:
            bands = Bands(_without_alpha(colours, alpha), alpha, dropped=bands.dropped - 1)
        elif is_opacity(alpha):
            bands = Bands(colours, alpha, dropped=bands.dropped - 1)
    has_no_data = "GDAL_NODATA" in page.tags and colours.dtype != np.uint8
    return replace(
        bands,
        white_is_zero=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        no_data=page.nodata if has_no_data else None,
    )


def _values(
    page: TiffPage, array_shape: tuple[int, int, int] | None, file_bytes: int
) -> NDArray[Any]:
    """H x W x C, whether the file has them pixel by pixel or band by band."""
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    # Some decoders fill in what is missing. Without compression, tifffile notices by itself.
    if page.compression != COMPRESSION.NONE and max(ends, default=0) > file_bytes:
        raise ValueError("it ends before its pixels do")
    # One thread, since each core has a worker.
    if array_shape:
        return page.parent.asarray(maxworkers=1).reshape(array_shape)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def _colours(page: TiffPage, values: NDArray[Any]) -> NDArray[Any]:
    """Grey or RGB. They are bytes unless they take a range."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = page.colormap
        if palette is None:
            raise ValueError("it has no palette")
        shift = 8 if palette.max() > 255 else 0  # Some programs write bytes, against the standard.
        return (palette.T >> shift).astype(np.uint8)[values[..., 0].astype(np.uint16)]
    if page.photometric == PHOTOMETRIC.SEPARATED:
        inks = at_full_scale(values, _bits(page))
        image = Image.frombytes("CMYK", (inks.shape[1], inks.shape[0]), inks.tobytes())
        return np.asarray(image.convert("RGB"))
    return values if _bits(page) > 8 else at_full_scale(values, _bits(page))


def _without_alpha(colours: NDArray[Any], alpha: NDArray[np.uint8]) -> NDArray[Any]:
    """Undo the multiplication of the colours by their opacity."""
    if alpha.min() == 255:
        return colours
    plain = colours * (255 / np.maximum(alpha[..., None], 1, dtype=np.float32))
    if colours.dtype.kind == "f":
        return plain
    return np.rint(plain).clip(max=np.iinfo(colours.dtype).max).astype(colours.dtype)

"""Decoding an image file by its content into upright RGB bytes."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ringdance.data.pixels.bands import BandFile, Bands
from ringdance.data.pixels.deep_files import open_deep_file
from ringdance.data.pixels.kinds import FIRST_BYTES, HEIC, heic_is_available, kind_by_first_bytes

Pixels = NDArray[np.uint8]
"""H x W x 3 bytes."""

BACKGROUND = (255, 255, 255)
DEFAULT_MAX_PIXELS = 100_000_000
READING_VERSION = 2
# Pillow knows more formats, some of which start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_END_OF_JPEG = b"\xff\xd9"
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_NO_IMAGE = "it is no image, or its header is damaged"


class BrokenImage(Exception):
    """The file gives no pixels. The message is the cause, without the file's name."""


@dataclass(frozen=True)
class Decoding:
    """Whether photographs are turned upright, and above how many pixels a file is broken.

    `pixel_range` has the values that become black and white in files of more than 8 bits.
    `version` is 1 for a run of the first release, which must find and decode its files as it did.
    """

    exif_rotation: bool = True
    max_pixels: int = DEFAULT_MAX_PIXELS
    # Not in the repr, by which packs on users' disks are recognised.
    pixel_range: tuple[float, float] | None = field(default=None, repr=False)
    version: int = field(default=READING_VERSION, repr=False)


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Pillow under our own pixel limit, silent on damaged metadata, with one kind of error."""
    pillows_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnidentifiedImageError as error:
        raise BrokenImage(_NO_IMAGE) from error
    except MemoryError as error:
        raise BrokenImage("its pixels do not fit in memory") from error
    except ModuleNotFoundError:  # The file may be sound, and must not be passed over.
        raise
    except Exception as error:  # Damaged files raise nearly any exception.
        raise BrokenImage(str(error) or type(error).__name__) from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


class Picture:
    """An image file whose header is read. `width` and `height` are those of the upright image.

    `band_file` is None unless another library than Pillow decodes it.
    """

    _image: ImageFile.ImageFile

    def __init__(self, content: bytes, decoding: Decoding) -> None:
        if not content:
            raise BrokenImage("the file is empty")
        self.content, self._decoding = content, decoding
        self.band_file: BandFile | None = None
        with _guarded():
            self.format = self._open()
        width, height = size = self.band_file.size if self.band_file else self._image.size
        if width * height > decoding.max_pixels:
            raise BrokenImage(
                f"it has {width:,} x {height:,} pixels, more than --max-pixels "
                f"{decoding.max_pixels:,}"
            )
        orientation = self._orientation()
        self._turn = _TURNS.get(orientation)
        self.width, self.height = size[::-1] if orientation >= 5 else size

    def _open(self) -> str:
        """Read the header, and return the format's name."""
        content, is_current = self.content, self._decoding.version >= 2
        if is_current and content.startswith(_TIFF_STARTS):
            from ringdance.data.pixels.tiff import open_tiff

            self.band_file = open_tiff(content, self._decoding.max_pixels)
            if self.band_file:
                return "TIFF"
        if is_current and _is_readable_heic(content):
            from pillow_heif import HeifImageFile

            self._image = HeifImageFile(io.BytesIO(content))
            return "HEIC"
        try:
            self._image = Image.open(io.BytesIO(content), formats=_known_formats())
        except UnidentifiedImageError:
            raise _unread(content) from None
        if is_current:
            self.band_file = open_deep_file(self._image, content)
        return "JPEG" if self._image.format == "MPO" else str(self._image.format)

    def _orientation(self) -> int:
        if self.format == "TIFF":  # Pillow turns one by itself, whatever `exif_rotation` says.
            orientation = self.band_file.orientation if self.band_file else 1
            return int(orientation) if orientation in range(1, 9) else 1
        if not self._decoding.exif_rotation or "exif" not in self._image.info:
            return 1
        with contextlib.suppress(BrokenImage), _guarded():  # Broken EXIF spoils no pixel.
            tag = self._image.getexif().get(ExifTags.Base.Orientation)
            return int(tag) if tag in _TURNS else 1
        return 1

    @property
    def is_deep(self) -> bool:
        """Whether its values have more than 8 bits, and so depend on `Decoding.pixel_range`."""
        return self.band_file is not None and self.band_file.depth is not None

    def bands(self) -> Bands:
        """Decode the values of a `band_file` as they are stored."""
        assert self.band_file
        with _guarded():
            return self.band_file.read()

    @property
    def is_plain_jpeg(self) -> bool:
        """Whole, upright, and colour or grey: any JPEG decoder gives the right pixels."""
        usual = self.format == "JPEG" and self._image.mode in ("RGB", "L") and self._turn is None
        return usual and self.content.endswith(_END_OF_JPEG)

    def decode(self, shrink: float = 1, rows: int | None = None) -> tuple[Pixels, int]:
        """The pixels, and the factor by which they are smaller than the image. Call it once.

        A JPEG comes up to `shrink` times smaller, and may end after the image's first `rows`.
        """
        factors = (8, 4, 2) if self.format == "JPEG" else ()
        factor = next((f for f in factors if f <= min(shrink, self.width, self.height)), 1)
        if self.is_plain_jpeg:
            # Pillow takes rarer subsamplings, and gives the cause of any other failure.
            with contextlib.suppress(ValueError, MemoryError):
                return self._decode_plain_jpeg(factor, rows or self.height), factor
        with _guarded():
            image: Image.Image
            if self.band_file:
                image = self.band_file.read().to_image(self._decoding.pixel_range)
            else:
                image = self._image
            if factor > 1:
                stored_width = image.width
                drafted = image.draft(None, (image.width // factor, image.height // factor))
                factor = round(stored_width / drafted[1][2]) if drafted else 1
            image = to_rgb(image)
            return np.asarray(image if self._turn is None else image.transpose(self._turn)), factor

    def verify(self) -> None:
        """Only decoding shows that a file is cut short. The smallest size is the quickest."""
        self.decode(shrink=8)

    def _decode_plain_jpeg(self, factor: int, rows: int) -> Pixels:
        content, height = self.content, self.height
        # libjpeg has no call to stop early, but it stops at the height that the header states.
        at = _height_field(content) if rows < height else None
        if at:
            content, height = b"".join((content[:at], rows.to_bytes(2), content[at + 2 :])), rows
        width, height = -(-self.width // factor), -(-height // factor)
        smaller = {"min_width": width, "min_height": height} if factor > 1 else {}
        pixels = simplejpeg.decode_jpeg(content, strict=False, **smaller)
        if pixels.shape != (height, width, 3):
            raise ValueError("another scale was chosen")
        return pixels


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _is_readable_heic(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and kind_by_first_bytes(start) is HEIC and heic_is_available()


def _unread(start: bytes) -> BrokenImage:
    """The error for a file that no decoder takes. It may be a sound one of another kind."""
    if _is_readable_heic(start):
        return BrokenImage("its format is HEIC, which a run of an earlier release does not read")
    kind = kind_by_first_bytes(start)
    return BrokenImage(kind.cause if kind else _NO_IMAGE)


def _height_field(jpeg: bytes) -> int | None:
    """Where a sequential JPEG states its height. A progressive one must be read to its end."""
    at = 2
    while at + 9 < len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] not in (0xDA, 0xFF):
        if jpeg[at + 1] in _SEQUENTIAL_FRAMES:
            return at + 5
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return None


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image of any mode. Transparent pixels are white.

    Deep values are scaled as `Decoding.version` 1 has it, which stored runs rely on.
    """
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        values = np.nan_to_num(np.asarray(image, np.float32))
        brightest = values.max()
        is_float = image.mode == "F"
        white = 1 if is_float and brightest <= 1 else max(255 if is_float else 65535, brightest)
        image = Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        overlay = image.convert("RGBA")
        image = Image.new("RGB", image.size, BACKGROUND)
        image.paste(overlay, mask=overlay)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def check_first_bytes(start: bytes) -> None:
    """Raise `BrokenImage` unless a file that begins with `start` may be an image."""
    tests = (Image.OPEN[name][1] for name in _known_formats())
    if not (any(accepts and accepts(start) for accepts in tests) or _is_readable_heic(start)):
        raise _unread(start)


def looks_like_image(path: str, version: int = 1) -> bool:
    """By its first bytes, for a file whose name does not say. `version` is `Decoding`'s."""
    if version >= 2:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start = file.read(FIRST_BYTES)
            if start.startswith(_TIFF_STARTS) or _is_readable_heic(start):
                return True
    with contextlib.suppress(BrokenImage), _guarded(), Image.open(path, formats=_known_formats()):
        return True
    return False

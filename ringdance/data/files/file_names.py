"""What a file's name says: that it is an image, or something that a system left behind."""

import os
import unicodedata

from ringdance.data.pixels.kinds import HEIC_EXTENSIONS, heic_is_available

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
_WITH_HEIC = (*IMAGE_EXTENSIONS, *HEIC_EXTENSIONS)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini", "icon\r"),
}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_image_name(name: str, reading_version: int = 2) -> bool:
    """Whether it is an image's name. HEIC counts even without its extra, so that a run names it."""
    extensions = _WITH_HEIC if reading_version > 1 else IMAGE_EXTENSIONS
    return name.lower().endswith(extensions) and not is_hidden(name)


def listed_extensions(reading_version: int) -> tuple[str, ...]:
    """Return the extensions of the files that can be read here."""
    return _WITH_HEIC if reading_version > 1 and heic_is_available() else IMAGE_EXTENSIONS


def listing_variant(reading_version: int) -> str:
    """Name the rules for what is an image, since a stored list holds only under the same."""
    if reading_version == 1:
        return ""
    return f".reading{reading_version}" + ("-heic" if heic_is_available() else "")


def extension_of(name: str) -> str:
    """Return the extension in lower case, or the words "no extension"."""
    if name.lower().endswith(".nii.gz"):  # A scan, and no archive.
        return ".nii.gz"
    return os.path.splitext(name)[1].lower() or "no extension"


def composed(name: str) -> str:
    """macOS writes an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def folder_order(parts: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The key that sorts folders alike on every system."""
    return tuple(map(composed, parts)), parts

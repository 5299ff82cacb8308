"""The heading under which a file that is not read as an image is counted."""

import contextlib

from ringdance.data.files.file_names import extension_of
from ringdance.data.files.zips import Place, read_first_bytes
from ringdance.data.pixels.kinds import FIRST_BYTES, kind_by_first_bytes


def heading_of(folder: Place, name: str) -> str:
    """Return the extension of a file in `folder`, or else the usual one of its content.

    Scanners name their DICOM files IM0001, or by an identifier such as 1.2.840.113.
    """
    extension = extension_of(name)
    if "." in name and not extension[1:].isdigit():
        return extension
    with contextlib.suppress(OSError):
        kind = kind_by_first_bytes(read_first_bytes(folder / name, FIRST_BYTES))
        if kind and kind.extensions:
            return kind.extensions[0]
    return extension

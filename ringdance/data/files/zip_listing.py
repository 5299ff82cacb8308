"""Listing the images in and below a folder of a zip archive, as if it were unpacked."""

import os
import sys
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ringdance.data.files.file_list import FileList, FileReader, Location
from ringdance.data.files.file_names import (
    composed,
    folder_order,
    is_hidden,
    listed_extensions,
)
from ringdance.data.files.list_cache import Listing
from ringdance.data.files.unread import heading_of
from ringdance.data.files.zips import ZipPath
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.disk.zip_members import READABLE_METHODS, Member, unreadable

_METHOD = Member._fields.index("method")


def list_zip(top: ZipPath, reading_version: int) -> Listing:
    """Do as `list_images`. Raises OSError if an image is stored in a way that cannot be read."""
    folders = dict(_folders(top))
    order = sorted(folders, key=folder_order)
    extensions, reader = listed_extensions(reading_version), FileReader()
    names, rows, counts, ignored = list[str](), list[int](), list[int](), Counter[str]()
    for parts in order:
        place = folders[parts]
        images = {}
        for name, row in zip(place.folder.files, place.folder.rows.tolist(), strict=True):
            if is_hidden(name):
                continue
            if name.lower().endswith(extensions) or (
                "." not in name and _looks_like_image(place.child(name), reader, reading_version)
            ):
                images[name] = row
            else:
                ignored[heading_of(place, name)] += 1
        in_order = sorted(images, key=composed)
        names += in_order
        rows += map(images.__getitem__, in_order)
        counts.append(len(images))
    encoded = list(map(os.fsencode, names))
    files = FileList(
        str(top),
        ["/".join(parts) for parts in order],
        np.repeat(np.arange(len(order), dtype=np.int32), counts),
        np.frombuffer(b"".join(encoded), np.uint8),
        np.cumsum(list(map(len, encoded)), dtype=np.int64),
        np.zeros(len(names), np.int32),
        top.index.members[rows],
        archive=str(top.archive),
    )
    methods = top.index.members[rows, _METHOD]
    is_readable = np.isin(methods, READABLE_METHODS)
    if not is_readable.all():
        sample = int(is_readable.argmin())
        raise unreadable(str(files.location(sample)), int(methods[sample]))
    return Listing(files, dict(ignored))


def _folders(top: ZipPath) -> Iterator[tuple[tuple[str, ...], ZipPath]]:
    """Yield `top` and each folder below it that is not hidden, after its path from `top`."""
    waiting: list[tuple[tuple[str, ...], ZipPath]] = [((), top)]
    while waiting:
        parts, place = waiting.pop()
        yield parts, place
        inner = [name for name in place.folder.subfolders if not is_hidden(name)]
        waiting += [((*parts, name), place.child(name)) for name in inner]


def _looks_like_image(file: ZipPath, reader: FileReader, reading_version: int) -> bool:
    member = file.member
    location = Location(str(file.archive), file.inner, member.offset, member.size, member)
    try:
        Picture(reader.read(location), Decoding(max_pixels=sys.maxsize, version=reading_version))
    except BrokenImage:
        return False
    return True

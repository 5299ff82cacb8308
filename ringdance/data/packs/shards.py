"""Writing one shard in WebDataset's layout. This is the work of the packer's workers."""

import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ringdance.data.files.file_list import FileReader, Location
from ringdance.data.pixels.crops import Box
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.data.pixels.resizing import decode_box
from ringdance.utils import atomic_write

_LONGEST_JPEG_SIDE = 65_500  # The limit of libjpeg.

Original = tuple[str, bytes | BrokenImage]
"""An image's name for messages, and its file's content or why there is none."""


@dataclass(frozen=True)
class Files:
    locations: list[Location]

    def __iter__(self) -> Iterator[Original]:
        reader = FileReader()
        for location in self.locations:
            try:
                yield str(location), reader.read(location)
            except BrokenImage as cause:
                yield str(location), cause


@dataclass(frozen=True)
class Encoding:
    """Images whose shorter side is above `short_side` become JPEGs of that size and `quality`.

    An image that would still be too long for a JPEG stays as it is. So does one of more than
    8 bits, since the range of its values is for each run to choose.
    """

    short_side: int | None = None
    quality: int = 90
    decoding: Decoding = field(default_factory=Decoding)

    def apply(self, content: bytes) -> tuple[str, bytes]:
        """The extension and the content to store."""
        picture = Picture(content, self.decoding)
        size = self._smaller_size(picture)
        if size is None:
            picture.verify()
            return "jpg" if picture.format == "JPEG" else picture.format.lower(), content
        pixels = decode_box(picture, Box(0, 0, picture.width, picture.height), size, "bicubic")
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=self.quality, optimize=True)
        return "jpg", file.getvalue()

    def _smaller_size(self, picture: Picture) -> tuple[int, int] | None:
        shorter = min(picture.width, picture.height)
        if self.short_side is None or shorter <= self.short_side or picture.is_deep:
            return None
        scale = self.short_side / shorter
        size = round(picture.width * scale), round(picture.height * scale)
        if max(size) > _LONGEST_JPEG_SIDE:
            return None
        return size


class ShardTask(NamedTuple):
    """A label is a class's number, or for multi-label data the list of an image's classes."""

    path: Path
    samples: list[int]
    labels: Sequence[int | list[int]]
    originals: Iterable[Original]
    encoding: Encoding


class Shard(NamedTuple):
    """`extents` are each image's offset and length, and `broken` the causes by name."""

    size: int
    sha256: str
    extents: list[tuple[int, int]]
    broken: dict[str, str]


def write_shard(task: ShardTask) -> Shard:
    """A broken image is stored as it is, so that a pack has the very samples of its source."""
    digest, extents, broken = hashlib.sha256(), [], {}
    with atomic_write(task.path) as file:

        def write(content: bytes) -> None:
            digest.update(content)
            file.write(content)

        for sample, label, (name, original) in zip(
            task.samples, task.labels, task.originals, strict=True
        ):
            try:
                if isinstance(original, BrokenImage):
                    raise original
                extension, content = task.encoding.apply(original)
            except BrokenImage as cause:
                broken[name] = str(cause)
                extension, content = "broken", original if isinstance(original, bytes) else b""
            label_extension = "json" if isinstance(label, list) else "cls"
            write(_member(f"{sample:09d}.{label_extension}", json.dumps(label).encode()))
            extents.append((file.tell() + tarfile.BLOCKSIZE, len(content)))
            write(_member(f"{sample:09d}.{extension}", content))
        write(bytes(2 * tarfile.BLOCKSIZE))
        size = file.tell()
    return Shard(size, digest.hexdigest(), extents, broken)


def _member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)

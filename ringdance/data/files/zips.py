"""Paths that lead into a zip archive, so that it can be searched like a folder."""

import errno
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from ringdance.data.files.zip_index import ZipFolder, ZipIndex, read_index
from ringdance.disk.limits import Limit
from ringdance.disk.paths import is_same, real_path
from ringdance.disk.reading import open_file, read_file
from ringdance.disk.zip_members import Member, read_member, read_start

_FIRST_BYTES = b"PK\x03\x04"


@dataclass(frozen=True, order=True)
class ZipPath:
    """The file or folder `inner` of the zip file `archive`. The archive itself is the folder "".

    `zipfile.Path` would go through all members for each folder that it lists.
    """

    archive: Path
    inner: str
    index: ZipIndex = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.archive}/{self.inner}" if self.inner else str(self.archive)

    def __truediv__(self, below: str | os.PathLike[str]) -> "Place":
        if os.path.isabs(below):
            return as_place(Path(below))
        first, *rest = PurePosixPath(below).parts or ("",)
        if first == "..":
            place = self.parent
        else:
            place = replace(self, inner=f"{self.inner}/{first}".strip("/"))
        return place / "/".join(rest) if rest else place

    @property
    def name(self) -> str:
        return self.inner.rpartition("/")[2] or self.archive.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Place":
        """The folder above. Above the archive's top, it is the folder that holds the archive."""
        if not self.inner:
            return self.archive.parent
        return replace(self, inner=self.inner.rpartition("/")[0])

    @property
    def folder(self) -> ZipFolder:
        """The names in this folder. Raises OSError if it is none."""
        if not self.is_dir():
            code = errno.ENOTDIR if self.is_file() else errno.ENOENT
            raise OSError(code, os.strerror(code), str(self))
        return self.index.folders[self.inner]

    @property
    def member(self) -> Member:
        """Where this file lies in the archive. Raises OSError if it is none."""
        member = self.index.member(self.inner)
        if member is None:
            code = errno.EISDIR if self.is_dir() else errno.ENOENT
            raise OSError(code, os.strerror(code), str(self))
        return member

    @property
    def size(self) -> int:
        """The number of bytes that this file unpacks to."""
        return self.member.size

    def is_dir(self) -> bool:
        return self.inner in self.index.folders

    def is_file(self) -> bool:
        return self.index.member(self.inner) is not None

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Iterator["ZipPath"]:
        """Yield the folders in this one, and then its files."""
        return map(self.child, [*self.folder.subfolders, *self.folder.files])

    def child(self, name: str) -> "ZipPath":
        """Return the entry `name` of this folder."""
        return ZipPath(self.archive, f"{self.inner}/{name}" if self.inner else name, self.index)


Place = Path | ZipPath
"""A file or a folder, on the disk or in a zip archive."""


def as_place(path: Place) -> Place:
    """Return a `ZipPath` for a zip file or for a path into one, and any other path as it is.

    Raises `UserError` if the zip file is damaged, and OSError if it cannot be read.
    """
    if isinstance(path, ZipPath):
        return path
    existing = next((above for above in (path, *path.parents) if os.path.exists(above)), None)
    if existing is None or not is_zip(existing):
        return path
    return ZipPath(existing, "", read_index(existing)) / path.relative_to(existing)


def is_zip(path: Path) -> bool:
    """Whether it is a file that is named as a zip archive, or has no extension and begins as one.

    The content alone does not tell, since spreadsheets and checkpoints are zip files too.
    """
    if not os.path.isfile(path):
        return False
    if path.suffix:
        return path.suffix.lower() == ".zip"
    with open_file(path) as file:
        return file.read(len(_FIRST_BYTES)) == _FIRST_BYTES


def real_place(place: Place) -> Place:
    """Return the absolute place without links."""
    if isinstance(place, ZipPath):
        return replace(place, archive=real_path(place.archive))
    return real_path(place)


def is_same_place(first: Place, second: Place) -> bool:
    """Whether both name one file or folder, by whatever links."""
    if isinstance(first, ZipPath) and isinstance(second, ZipPath):
        return first.inner == second.inner and is_same(first.archive, second.archive)
    return isinstance(first, Path) and isinstance(second, Path) and is_same(first, second)


def read_place(place: Place, limit: Limit) -> bytes:
    """Return a whole file, which may be a pipe. Raises OSError as `read_file` does."""
    if not isinstance(place, ZipPath):
        return read_file(place, limit, allow_pipe=True)
    limit.check(place.size, str(place))
    with open_file(place.archive) as file:
        return read_member(functools.partial(_read_range, file), place.member, str(place))


def read_first_bytes(place: Place, length: int) -> bytes:
    """Return the start of a regular file. Raises OSError if it cannot be read."""
    if not isinstance(place, ZipPath):
        with open_file(place) as file:
            return file.read(length)
    with open_file(place.archive) as file:
        return read_start(functools.partial(_read_range, file), place.member, str(place), length)


def _read_range(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)

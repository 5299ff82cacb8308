"""A list of image files as a few flat arrays: 16 bytes and its name for each, and no objects."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import IO, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringdance.data.files.class_map import renumber
from ringdance.data.label_sets import LabelSets
from ringdance.data.pixels.decoding import BrokenImage, check_first_bytes
from ringdance.disk import limits
from ringdance.disk.reading import open_file, read_file, within_memory

_MOST_OPEN_FILES = 700  # All shards of ImageNet, and well below the usual limit of 1,024.
# A larger file is read only if it begins as an image. A smaller one is not worth the extra call.
_LARGE_FILE_BYTES = 32 * limits.MIB
_FIRST_BYTES = 32


class Location(NamedTuple):
    """A whole file, or `length` bytes at `offset` of a tar file, in which they are `member`."""

    path: str
    member: str = ""
    offset: int = 0
    length: int = 0

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else self.path


@dataclass(frozen=True)
class FileList:
    """File i lies in `containers[container[i]]`, a folder or a tar file below `root`.

    Its name ends at `name_ends[i]` of `names`. In tar files, `extents[i]` is its offset and length.
    Files with the same number in `groups` show one subject, and must stay in one split.
    """

    root: str
    containers: list[str]
    container: NDArray[np.int32]
    names: NDArray[np.uint8]
    name_ends: NDArray[np.int64]
    labels: NDArray[np.int32]
    extents: NDArray[np.int64] | None = None
    groups: NDArray[np.int32] | None = None

    @classmethod
    def of(
        cls,
        root: str = "",
        containers: Sequence[str] = (),
        container: ArrayLike = (),
        names: Sequence[str] = (),
        labels: ArrayLike = (),
        extents: ArrayLike | None = None,
    ) -> Self:
        """Make a list from plain sequences."""
        encoded = list(map(os.fsencode, names))
        return cls(
            root,
            list(containers),
            np.asarray(container, np.int32),
            np.frombuffer(b"".join(encoded), np.uint8),
            np.cumsum([len(name) for name in encoded], dtype=np.int64),
            np.asarray(labels, np.int32),
            None if extents is None else np.asarray(extents, np.int64).reshape(-1, 2),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, sample: int) -> str:
        """Return a file's name within its folder or tar file."""
        start = self.name_ends[sample - 1] if sample else 0
        return os.fsdecode(self.names[start : self.name_ends[sample]].tobytes())

    def location(self, sample: int) -> Location:
        """Return where a file's bytes are."""
        container = os.path.join(self.root, self.containers[self.container[sample]])
        if self.extents is None:
            return Location(os.path.join(container, self.name(sample)))
        return Location(container, self.name(sample), *self.extents[sample].tolist())

    def spread(self, count: int) -> list[Location]:
        """Up to `count` files from the whole list, evenly spaced."""
        samples = np.linspace(0, len(self) - 1, min(count, len(self))).astype(int)
        return [self.location(sample) for sample in samples]

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return the files for which `keep` is true."""
        if keep.all():
            return self
        lengths = np.diff(self.name_ends, prepend=0)
        return replace(
            self,
            container=self.container[keep],
            names=self.names[np.repeat(keep, lengths)],
            name_ends=np.cumsum(lengths[keep]),
            labels=self.labels[keep],
            extents=None if self.extents is None else self.extents[keep],
            groups=None if self.groups is None else self.groups[keep],
        )

    def with_labels(self, labels: ArrayLike) -> Self:
        """Return the same files with other labels."""
        return replace(self, labels=np.asarray(labels, np.int32))

    def renumbered(self, old: list[str], new: list[str]) -> Self:
        """Return the files with the numbers that their classes `old` have among `new`."""
        return self.with_labels(renumber(self.labels, old, new))

    def digest(self) -> str:
        """Of the names and labels, so it is the same for folders, a copy of them and their pack."""
        digest = hashlib.sha256(self.names.data)
        digest.update(self.labels.data)
        return digest.hexdigest()


@dataclass(frozen=True)
class FileData:
    """Images that stay on disk. Any split may be empty. `notes` are for the user.

    With `label_sets`, the files' labels number those sets, and not the classes. `val_is_test` says
    that the data has no validation split, so that its test split stands in as `val`.
    """

    name: str
    classes: list[str]
    train: FileList
    val: FileList
    notes: tuple[str, ...] = ()
    digest: str = ""
    test: FileList = field(default_factory=FileList.of)
    label_sets: LabelSets | None = None
    val_is_test: bool = False

    decoded_size = None
    statistics = None
    tensor_shape = None


def _check_if_large(file: IO[bytes], size: int) -> None:
    if size > _LARGE_FILE_BYTES:
        check_first_bytes(file.read(_FIRST_BYTES))
        file.seek(0)


class FileReader:
    """Keeps tar files open, because opening is the costly call on a network file system."""

    def __init__(self) -> None:
        self._open: dict[str, BinaryIO] = {}

    def read(self, location: Location) -> bytes:
        """Return a file's bytes. Raises `BrokenImage` if they cannot be read."""
        try:
            if not location.member:
                return read_file(
                    location.path, limits.IMAGE_FILE, allow_pipe=True, check=_check_if_large
                )
            content = self._read_member(location)
        except OSError as error:
            raise BrokenImage(f"it cannot be read: {error.strerror}") from error
        if len(content) < location.length:
            raise BrokenImage("the tar file ends before it")
        return content

    def _read_member(self, location: Location) -> bytes:
        limits.IMAGE_FILE.check(location.length, location.path)
        if location.length > _LARGE_FILE_BYTES:
            check_first_bytes(self._read_range(location.path, location.offset, _FIRST_BYTES))
        with within_memory(location.path):
            return self._read_range(location.path, location.offset, location.length)

    def _read_range(self, path: str, offset: int, length: int) -> bytes:
        tar = self._tar(path)
        tar.seek(offset)
        return tar.read(length)

    def _tar(self, path: str) -> BinaryIO:
        if path not in self._open:
            if len(self._open) >= _MOST_OPEN_FILES:
                self._open.popitem()[1].close()
            # A buffer is as large as the file system's blocks: megabytes on some clusters.
            self._open[path] = open_file(path, buffering=0)
        return self._open[path]

    def __del__(self) -> None:
        for file in self._open.values():
            file.close()

"""A list of image files as a few flat arrays: 16 bytes and its name for each, and no objects."""

import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringdance.data.files.class_map import renumber
from ringdance.data.label_sets import LabelSets
from ringdance.data.pixels.decoding import BrokenImage, check_first_bytes
from ringdance.data.pixels.kinds import FIRST_BYTES
from ringdance.disk import limits
from ringdance.disk.reading import open_file, read_file, within_memory
from ringdance.disk.zip_members import Member, read_member, read_start

_MOST_OPEN_FILES = 700  # All shards of ImageNet, and well below the usual limit of 1,024.
# A larger file is read only if it begins as an image. A smaller one is not worth the extra call.
_LARGE_FILE_BYTES = 32 * limits.MIB
_FILES_AT_ONCE = 65_536

UNSEEN_LABELS = "no training image has the label"
"""The beginning of a note on the data, which an open set leaves out."""


class Location(NamedTuple):
    """A whole file, or `length` bytes at `offset` of a tar file, in which they are `member`.

    In a zip file, `zipped` says how to unpack those bytes.
    """

    path: str
    member: str = ""
    offset: int = 0
    length: int = 0
    zipped: Member | None = None

    def __str__(self) -> str:
        if self.zipped:
            return f"{self.path}/{self.member}"
        return f"{self.member} in {self.path}" if self.member else self.path


@dataclass(frozen=True)
class FileList:
    """File i lies in `containers[container[i]]`, a folder or a tar file below `root`.

    Its name ends at `name_ends[i]` of `names`. In tar files, `extents[i]` is its offset and length.
    If `root` is or leads into the zip file `archive`, `extents[i]` has the fields of a `Member`.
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
    archive: str = ""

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

    def all_names(self) -> Iterator[str]:
        """Yield each file's `name`, several times faster than asking for them one by one."""
        start = 0
        for first in range(0, len(self), _FILES_AT_ONCE):
            ends = self.name_ends[first : first + _FILES_AT_ONCE]
            # No name holds a zero, so zeros can part them.
            parted = np.insert(self.names[start : ends[-1]], ends[:-1] - start, 0)
            yield from os.fsdecode(parted.tobytes()).split("\0")
            start = ends[-1]

    def relative_path(self, sample: int) -> str:
        """Return a file's folder and name below `root`."""
        return os.path.join(self.containers[self.container[sample]], self.name(sample))

    def relative_paths(self) -> Iterator[str]:
        """Yield each file's `relative_path`."""
        return self._paths_below("")

    def paths(self) -> Iterator[str]:
        """Yield each file's whole path. An archive is like a folder, as in data.zip/cat/1.jpg."""
        return self._paths_below(self.root)

    def _paths_below(self, root: str) -> Iterator[str]:
        folders = [os.path.join(root, container, "") for container in self.containers]
        for container, name in zip(self.container.tolist(), self.all_names(), strict=True):
            yield folders[container] + name

    def location(self, sample: int) -> Location:
        """Return where a file's bytes are."""
        if self.archive and self.extents is not None:
            zipped = Member(*self.extents[sample].tolist())
            path = f"{self.root}/{self.relative_path(sample)}"
            member = path.removeprefix(f"{self.archive}/")
            return Location(self.archive, member, zipped.offset, zipped.size, zipped)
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

    def take(self, samples: ArrayLike) -> Self:
        """Return the files with these numbers, in this order. A number may occur again."""
        samples = np.asarray(samples, np.int64)
        lengths = np.diff(self.name_ends, prepend=0)[samples]
        ends = np.cumsum(lengths)
        names = np.empty(lengths.sum(), np.uint8)
        # In parts, since the positions of the names' bytes take eight times their memory.
        for first in range(0, len(samples), _FILES_AT_ONCE):
            part = slice(first, first + _FILES_AT_ONCE)
            start, stop = ends[first] - lengths[first], ends[part][-1]
            shifts = np.repeat(self.name_ends[samples[part]] - ends[part], lengths[part])
            names[start:stop] = self.names[np.arange(start, stop) + shifts]
        return replace(
            self,
            container=self.container[samples],
            names=names,
            name_ends=ends,
            labels=self.labels[samples],
            extents=None if self.extents is None else self.extents[samples],
            groups=None if self.groups is None else self.groups[samples],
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
    that the data has no validation split, so that its test split stands in as `val`. `from_table`
    says that a table lists the images, so that other files in their folders are no part of them.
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
    from_table: bool = False

    decoded_size = None
    statistics = None
    tensor_shape = None


def _check_if_large(file: IO[bytes], size: int) -> None:
    if size > _LARGE_FILE_BYTES:
        check_first_bytes(file.read(FIRST_BYTES))
        file.seek(0)


class FileReader:
    """Keeps tar and zip files open, because opening is the costly call on a network file system."""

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
            raise BrokenImage(f"the {'zip' if location.zipped else 'tar'} file ends before it")
        return content

    def _read_member(self, location: Location) -> bytes:
        limits.IMAGE_FILE.check(location.length, location.path)
        if location.zipped:
            return self._read_zipped(location, location.zipped)
        if location.length > _LARGE_FILE_BYTES:
            check_first_bytes(self._read_range(location.path, location.offset, FIRST_BYTES))
        with within_memory(location.path):
            return self._read_range(location.path, location.offset, location.length)

    def _read_zipped(self, location: Location, member: Member) -> bytes:
        read_range = functools.partial(self._read_range, location.path)
        if member.size > _LARGE_FILE_BYTES:
            check_first_bytes(read_start(read_range, member, location.member, FIRST_BYTES))
        return read_member(read_range, member, location.member)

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

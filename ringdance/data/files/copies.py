"""Finding image files that have the same content, but lie in two splits or two classes.

Such a file flatters the score, or teaches the network two answers for one picture.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileData, FileList, Location
from ringdance.data.files.list_cache import IO_THREADS
from ringdance.data.files.pooled_reader import PooledReader
from ringdance.disk import limits
from ringdance.utils import chunks

Keys = NDArray[np.int64]
"""A number for each file of the training, validation and test split, in that order.

Files with the same content have the same number, and `UNKNOWN` is that of a file not compared.
"""

UNKNOWN = 0
# What a run spends at most. These are counts, so that its notes do not depend on a disk's speed.
_MOST_FILES_COMPARED = 20_000
_MOST_FILES_READ = 5_000
_MOST_BYTES_READ = 256 * limits.MIB
_NAME_BYTES_HASHED = 16
_SPLIT_NAMES = ("training", "validation", "test")
_SEE_ALL = "`ringdance data check` compares all files, and lists the copies"


class _Files(NamedTuple):
    """The files of all splits under one numbering."""

    splits: tuple[FileList, ...]
    split: NDArray[np.int8]
    labels: NDArray[np.int32]

    @classmethod
    def of(cls, data: FileData) -> "_Files":
        splits = (data.train, data.val, data.test)
        split = np.repeat(np.arange(len(splits), dtype=np.int8), list(map(len, splits)))
        return cls(splits, split, np.concatenate([files.labels for files in splits]))

    def location(self, number: int) -> Location:
        split = self.split[number]
        return self.splits[split].location(number - sum(map(len, self.splits[:split])))


def content_key(content: bytes) -> int:
    """Return a file's number in `Keys`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def with_copy_notes(data: FileData) -> FileData:
    """Add notes on the copies that can be found cheaply. Of large data, a sample is compared."""
    files = _Files.of(data)
    keys, compared = _cheap_keys(data, files)
    notes = copy_notes(data, keys)
    if compared < len(keys):
        notes.append(
            f"a sample of {compared:,} of the {len(keys):,} files was searched for those that are "
            f"in two splits or classes. {_SEE_ALL}"
        )
    elif notes:
        notes[-1] += f". {_SEE_ALL}"
    return replace(data, notes=(*data.notes, *notes))


def copy_notes(data: FileData, keys: Keys) -> list[str]:
    """Count the files that are in two splits, and those that have two labels."""
    files, notes = _Files.of(data), []

    def example(number: int, is_other: NDArray[np.bool_]) -> str:
        other = int(np.argmax((keys == keys[number]) & is_other))
        return f"such as {files.location(number)} and {files.location(other)}"

    for later, earlier in ((1, 0), (2, 0), (2, 1)):
        in_later, in_earlier = files.split == later, files.split == earlier
        repeated = np.flatnonzero(in_later & np.isin(keys, keys[in_earlier]) & (keys != UNKNOWN))
        if len(repeated):
            notes.append(
                f"{len(repeated):,} of the {in_later.sum():,} {_SPLIT_NAMES[later]} images are "
                f"copies of {_SPLIT_NAMES[earlier]} images, {example(repeated[0], in_earlier)}, "
                "which flatters their score"
            )
    torn = np.flatnonzero(_differs_among_equal(keys, files.labels))
    if len(torn):
        kind = "have different labels" if data.label_sets else "are in two classes or more"
        notes.append(
            f"{len(np.unique(keys[torn])):,} picture(s) {kind}, as identical files "
            f"{example(torn[0], files.labels != files.labels[torn[0]])}"
        )
    if not len(data.val):
        twins = np.flatnonzero(_is_repeated(keys) & (files.split == 0))
        twins = twins[~np.isin(keys[twins], keys[files.split != 0]) & ~np.isin(twins, torn)]
        if len(twins):
            notes.append(
                f"{len(twins):,} files have a copy in their own class, "
                f"{example(twins[0], np.arange(len(keys)) != twins[0])}. One may be held out for "
                "validation while the other is trained on"
            )
    return notes


def copies(data: FileData, keys: Keys) -> Iterator[list[Location]]:
    """Yield each set of equal files that spans splits or classes, or may after a draw."""
    files = _Files.of(data)
    is_told = _differs_among_equal(keys, _sides(files, data))
    numbers = np.flatnonzero(is_told)
    sets: dict[int, list[int]] = {}
    for number, key in zip(numbers.tolist(), keys[numbers].tolist(), strict=True):
        sets.setdefault(key, []).append(number)
    for equal in sets.values():
        yield list(map(files.location, equal))


def _sides(files: _Files, data: FileData) -> NDArray[np.int64]:
    """Number the files so that two copies do no harm if they have the same number."""
    if not len(data.val):
        return np.arange(len(files.labels))
    return files.labels.astype(np.int64) * len(files.splits) + files.split


def _is_repeated(keys: Keys) -> NDArray[np.bool_]:
    return _differs_among_equal(keys, np.arange(len(keys)))


def _differs_among_equal(keys: Keys, values: NDArray[np.integer]) -> NDArray[np.bool_]:
    """For each file, whether one with the same key has another of `values`."""
    known = np.flatnonzero(keys != UNKNOWN)
    _, first, inverse = np.unique(keys[known], return_index=True, return_inverse=True)
    is_mixed = np.zeros(len(first), bool)
    is_mixed[inverse[values[known] != values[known][first][inverse]]] = True
    differs = np.zeros(len(keys), bool)
    differs[known] = is_mixed[inverse]
    return differs


def _cheap_keys(data: FileData, files: _Files) -> tuple[Keys, int]:
    """Return the keys that the budget allows, and how many files have been compared.

    Only files of equal size are read, and in a zip archive only those of equal checksum.
    """
    names = np.concatenate([_name_hashes(split) for split in files.splits])
    if all(split.archive or not len(split) for split in files.splits):
        # The table of contents has all sizes and checksums.
        members = np.concatenate([split.extents for split in files.splits if len(split)])
        numbers = np.arange(len(names))
        _, sizes, _, _, checksums = members.T
        identities, looks = numbers + 1, np.where(sizes > 0, sizes << 32 | checksums, UNKNOWN)
    else:
        # A copy usually keeps its name, so files of one name are in the sample together.
        numbers = np.sort(np.argsort(names, kind="stable")[:_MOST_FILES_COMPARED])
        identities, sizes = _identify(list(map(files.location, numbers.tolist())))
        looks = sizes
    suspects = np.flatnonzero(
        _differs_among_equal(looks, _sides(files, data)[numbers])
        & _differs_among_equal(looks, identities)
    )
    # Equal files must be neighbours, since the budget may end anywhere. Equal names are likeliest.
    twins = names[numbers[suspects]] ^ looks[suspects]
    has_twin = _is_repeated(twins)
    suspects = suspects[np.lexsort((looks[suspects], twins * has_twin, ~has_twin))]
    affordable = np.cumsum(sizes[suspects]) <= _MOST_BYTES_READ
    read = suspects[affordable][:_MOST_FILES_READ]
    keys = np.full(len(names), UNKNOWN, np.int64)
    keys[numbers] = identities  # Links to one file are equal without being read.
    keys[numbers[read]] = _content_keys(list(map(files.location, numbers[read].tolist())))
    return keys, len(numbers) - len(suspects) + len(read)


def _name_hashes(files: FileList) -> NDArray[np.int64]:
    """Hash the end of each file's name."""
    starts = files.name_ends - np.diff(files.name_ends, prepend=0)
    hashes = np.zeros(len(files), np.int64)
    for back in range(1, _NAME_BYTES_HASHED + 1):
        hashes ^= files.names[np.maximum(files.name_ends - back, starts)]
        hashes *= 0x2545F4914F6CDD1D
    return hashes


def _identify(locations: list[Location]) -> tuple[Keys, NDArray[np.int64]]:
    """Return a number that links to one file share, and the size, or `UNKNOWN` for both."""

    def identify(location: Location) -> tuple[int, int]:
        if location.member:
            where, size = repr((location.path, location.offset)), location.length
        else:
            try:
                status = os.stat(location.path)
            except OSError:
                return UNKNOWN, UNKNOWN
            # Some network file systems number no file.
            where, size = repr((status.st_dev, status.st_ino or location.path)), status.st_size
        return content_key(where.encode()) if size else UNKNOWN, size

    with ThreadPoolExecutor(IO_THREADS) as threads:
        parts = threads.map(lambda part: list(map(identify, part)), chunks(locations, 256))
        found = np.array([each for part in parts for each in part], np.int64).reshape(-1, 2)
    return found[:, 0], found[:, 1]


def _content_keys(locations: list[Location]) -> list[int]:
    reader = PooledReader(IO_THREADS)
    try:
        contents = (each for part in chunks(locations, 256) for each in reader.start(part))
        return [content_key(each) if isinstance(each, bytes) else UNKNOWN for each in contents]
    finally:
        reader.close()

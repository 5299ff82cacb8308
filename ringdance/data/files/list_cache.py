"""File lists kept in the user's cache folder, until something that they list changes."""

import contextlib
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ringdance.data.files.file_list import FileList
from ringdance.disk.archives import open_zip
from ringdance.disk.limits import Refused
from ringdance.disk.paths import real_path
from ringdance.disk.reading import open_file, parse_json, within_memory
from ringdance.utils import Busy, atomic_write, cache_home, chunks, warn

FORMAT_VERSION = 1
IO_THREADS = 16
_ARRAYS = ("container", "names", "name_ends", "labels", "extents", "groups")
# File systems keep times coarsely, so a change just after a listing may leave them as they were.
_SETTLING_SECONDS = 2


class Listing(NamedTuple):
    """The files, and the lister's own `facts` about them, which JSON can hold."""

    files: FileList
    facts: Any


def write_list(file: BinaryIO, listing: Listing) -> None:
    files = listing.files
    header = json.dumps({"containers": files.containers, "facts": listing.facts}).encode()
    arrays = {name: getattr(files, name) for name in _ARRAYS if getattr(files, name) is not None}
    np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)


def read_list(path: Path, root: str) -> Listing:
    """Raises OSError if the file is unreadable or over a limit, and ValueError if it is damaged."""
    with open_file(path) as file, open_zip(file, path) as archive:
        try:
            with within_memory(path):
                arrays = {n.removesuffix(".npy"): _array(archive, n) for n in archive.namelist()}
            header = parse_json(arrays.pop("header").tobytes(), path)
            listing = Listing(FileList(root, header["containers"], **arrays), header["facts"])
            is_sound = _is_consistent(listing.files)
        except Refused:
            raise
        except Exception as error:  # A damaged archive raises nearly any exception.
            raise ValueError(str(error)) from error
    if not is_sound:
        raise ValueError("its arrays do not fit together")
    return listing


def _array(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member)
        if member.read(1):  # zipfile tests the checksum only at a member's end.
            raise ValueError(f"{name} is longer than its array")
    return array


def _is_consistent(files: FileList) -> bool:
    """Whether every sample has a name, a label and a place."""
    columns: list[Any] = [files.container, files.name_ends, files.labels]
    if files.extents is not None:
        offsets, lengths = files.extents.T
        columns += [offsets, lengths]
    if files.groups is not None:
        columns.append(files.groups)
    for column in columns:
        if column.shape != (len(files),) or column.dtype.kind != "i" or column.min(initial=0) < 0:
            return False
    return (
        all(isinstance(container, str) for container in files.containers)
        and files.container.max(initial=-1) < len(files.containers)
        and files.names.dtype == np.uint8
        and files.names.shape == (files.name_ends.max(initial=0),)
    )


def cached(root: Path, make: Callable[[], Listing], variant: str = "") -> Listing:
    """The list of `root`, a folder or a tar file. It is made again if a container has changed.

    Each `variant` of the rules for what is an image has a list of its own.
    """
    root = real_path(root)
    # A stored list that fails in any way is made again, and replaced.
    with contextlib.suppress(OSError, ValueError, TypeError):
        is_folder = root.is_dir()
        above = root if is_folder else root.parent
        files, (stamps, facts) = read_list(_place(root, variant), str(above))
        if (files.extents is None) == is_folder and stamps == _stamps(files):
            return Listing(files, facts)
        del files
    began = time.time_ns()
    listing = make()
    try:
        stamps = _stamps(listing.files)
        if max(changed for changed, *_ in stamps) < began - _SETTLING_SECONDS * 10**9:
            _store(_place(root, variant), Listing(listing.files, (stamps, listing.facts)))
    except OSError as error:
        place = error.filename or "the cache"
        warn(
            f"The file list cannot be kept in {place}: {error.strerror}. "
            "To spare later runs the listing, set XDG_CACHE_HOME to a folder that you can write."
        )
    return listing


def _place(root: Path, variant: str = "") -> Path:
    """Where the list of `root` is kept. Raises OSError for a user with no home."""
    key = hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
    return cache_home() / "lists" / f"{key}{variant}.v{FORMAT_VERSION}.npz"


def _stamps(files: FileList) -> list[list[int]]:
    """A folder's times change when an entry is added, removed or renamed."""

    def stamp(containers: Iterable[str]) -> list[list[int]]:
        found = (os.stat(os.path.join(files.root, container)) for container in containers)
        return [[status.st_ctime_ns, status.st_mtime_ns, status.st_size] for status in found]

    parts = chunks(files.containers, 64)
    with ThreadPoolExecutor(IO_THREADS) as threads:
        return [each for part in threads.map(stamp, parts) for each in part]


def _store(path: Path, listing: Listing) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # If it is busy, another job is storing the same list.
    with contextlib.suppress(Busy), atomic_write(path) as file:
        write_list(file, listing)

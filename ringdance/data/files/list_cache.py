"""File lists kept in the user's cache folder, until something that they list changes."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ringdance.data.files.file_list import FileList
from utils import atomic_write, cache_home, chunks, try_lock, warn

FORMAT_VERSION = 1
IO_THREADS = 16
_ARRAYS = ("container", "names", "name_ends", "labels", "extents")
# File systems keep times coarsely, so a change just after a listing may leave them as they were.
_SETTLING_SECONDS = 2


class Listing(NamedTuple):
    """The files, and the lister's own `facts` about them, which JSON can hold."""

    files: FileList
    facts: Any


def write_list(file: BinaryIO, listing: Listing) -> None:
    files = listing.files
    header = json.dumps({"containers": files.containers, "facts": listing.facts}).encode()
    arrays = {name: array for name in _ARRAYS if (array := getattr(files, name)) is not None}
    np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)


def read_list(path: Path, root: str) -> Listing:
    """Raises OSError if the file is unreadable, and ValueError if it fails its checksums."""
    with path.open("rb") as file:
        try:
            with np.load(file) as stored:
                header = json.loads(stored["header"].tobytes())
                arrays = {name: stored[name] for name in _ARRAYS if name in stored}
            return Listing(FileList(root, header["containers"], **arrays), header["facts"])
        except Exception as error:  # A damaged archive raises nearly any exception.
            raise ValueError(str(error)) from error


def cached(root: Path, make: Callable[[], Listing]) -> Listing:
    """The list of `root`, a folder or a tar file. It is made again if a container has changed."""
    root = root.resolve()
    key = hashlib.sha256(os.fsencode(root)).hexdigest()[:32]
    path = cache_home() / "lists" / f"{key}.v{FORMAT_VERSION}.npz"
    with contextlib.suppress(OSError, ValueError):
        files, (stamps, facts) = read_list(path, str(root if root.is_dir() else root.parent))
        if stamps == _stamps(files):
            return Listing(files, facts)
        del files
    began = time.time_ns()
    listing = make()
    try:
        stamps = _stamps(listing.files)
        if max(changed for changed, *_ in stamps) < began - _SETTLING_SECONDS * 10**9:
            _store(path, Listing(listing.files, (stamps, listing.facts)))
    except OSError as error:
        warn(
            f"The file list cannot be kept in {path.parent}: {error.strerror}. "
            "To spare later runs the listing, set XDG_CACHE_HOME to a folder that you can write."
        )
    return listing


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
    with path.with_suffix(".lock").open("ab") as lock:
        if try_lock(lock):  # Otherwise another job is storing the same list.
            with atomic_write(path) as file:
                write_list(file, listing)

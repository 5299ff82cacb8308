"""Searching the first few levels below a folder, whatever links they hold."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def is_folder(entry: os.DirEntry[str]) -> bool:
    """As `entry.is_dir()`, but a link to itself is like any other link that leads nowhere."""
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno == errno.ELOOP:
            return False
        raise


def levels(
    top: Path, depth: int, subfolders: Callable[[Path], Iterable[Path]]
) -> Iterator[list[Path]]:
    """`[top]`, then the folders in it, and so on for `depth` levels below it.

    A folder that several paths lead to is entered once, so that links cannot multiply the work.
    """
    entered = set()
    level = [top]
    yield level
    for _ in range(depth):
        below: list[Path] = []
        for folder in sorted(level, key=os.path.islink):  # A folder's own name before a link's.
            status = folder.stat()
            identity = (status.st_dev, status.st_ino)
            if identity not in entered:
                entered.add(identity)
                below += subfolders(folder)
        level = below
        yield level

"""Listing the images in and below a folder, without hidden and side files."""

import functools
import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileList
from ringdance.data.files.file_names import (
    IMAGE_EXTENSIONS,  # noqa: F401 (It was released in this module.)
    composed,
    folder_order,
    is_hidden,
    is_image_name,
    listed_extensions,
    listing_variant,
)
from ringdance.data.files.list_cache import IO_THREADS, Listing, cached
from ringdance.data.files.unread import heading_of
from ringdance.data.files.zip_listing import list_zip
from ringdance.data.files.zips import Place, ZipPath, real_place
from ringdance.data.pixels.decoding import looks_like_image
from ringdance.disk import limits
from ringdance.disk.paths import real_path
from ringdance.disk.walking import is_folder, levels
from ringdance.utils import say

AnyPlace = TypeVar("AnyPlace", bound=Place)

_SECONDS_BETWEEN_LINES = 10
_PATIENCE_SECONDS = 0.2


def subfolders(folder: AnyPlace) -> list[AnyPlace]:
    """List the folders in `folder` that are not hidden, in the order of their names."""
    if isinstance(folder, ZipPath):
        names = folder.folder.subfolders
    else:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if is_folder(entry)]
    return _entries(folder, names)


def files_in(folder: AnyPlace) -> list[AnyPlace]:
    """List the other entries of `folder` that are not hidden, in the order of their names."""
    return _entries(folder, list(file_names_in(folder)))


def zips_in(folder: Place) -> list[Path]:
    """List the zip archives in `folder` that can be read in place. Those in another cannot."""
    if isinstance(folder, ZipPath):
        return []
    return _entries(
        folder, [name for name in file_names_in(folder) if name.lower().endswith(".zip")]
    )


def file_names_in(folder: Place) -> Iterator[str]:
    """Yield the names of the entries that are no folders, hidden ones too, in any order."""
    if isinstance(folder, ZipPath):
        yield from folder.folder.files
    else:
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries if not is_folder(entry))


def _entries(folder: AnyPlace, names: list[str]) -> list[AnyPlace]:
    join = folder.child if isinstance(folder, ZipPath) else folder.joinpath
    return [cast(AnyPlace, join(name)) for name in sorted(names) if not is_hidden(name)]


def holds_images(folder: Place, reading_version: int = 2) -> bool:
    """Whether `folder` itself has an entry with an image's name."""
    if isinstance(folder, ZipPath):
        return any(is_image_name(name, reading_version) for name in folder.folder.files)
    with os.scandir(folder) as entries:
        return any(is_image_name(entry.name, reading_version) for entry in entries)


def has_images(folder: Place, depth: int, reading_version: int = 2) -> bool:
    """Whether `folder` holds images, or a folder up to `depth` levels below it does."""
    below = (inner for level in folder_levels(folder, depth) for inner in level)
    return any(holds_images(inner, reading_version) for inner in below)


def folder_levels(top: Place, depth: int) -> Iterator[list[Place]]:
    """Yield `[top]`, then the readable folders in it, and so on for `depth` levels below it."""
    if isinstance(top, Path):
        yield from map(list, levels(top, depth, readable_subfolders))
        return
    level: list[Place] = [top]
    yield level
    for _ in range(depth):
        level = [inner for folder in level for inner in subfolders(folder)]
        yield level


def readable_subfolders(folder: AnyPlace) -> list[AnyPlace]:
    """List those of the `subfolders` that this user may read."""
    found = subfolders(folder)
    return [inner for inner in found if isinstance(inner, ZipPath) or os.access(inner, os.R_OK)]


def class_folder_names(split: Place | None) -> list[str]:
    """Return the names of the folders in `split`, or in the wrappers that it consists of."""
    if split is None or split.is_file():
        return []
    passed = {real_place(split)}
    folders = subfolders(split)
    while len(folders) == 1 and real_place(folders[0]) not in passed:
        passed.add(real_place(folders[0]))
        folders = subfolders(folders[0])
    return [composed(folder.name) for folder in folders]


def list_images(folder: Place, reading_version: int = 2) -> Listing:
    """The images in the order of their paths, with every folder as a container, "" the first.

    The facts count the other files by extension.
    """
    real = real_place(folder)
    if isinstance(real, ZipPath):
        return list_zip(real, reading_version)
    walk = functools.partial(_walk, str(real), reading_version)
    return cached(real, walk, listing_variant(reading_version))


class _Folder(NamedTuple):
    parts: tuple[str, ...]
    ancestors: frozenset[tuple[int, int]]


class _Content(NamedTuple):
    names: bytes
    name_lengths: NDArray[np.uint16]
    ignored: Counter[str]
    children: list[_Folder]
    identity: tuple[int, int]
    links_to_folders: int


def _scan(root: str, version: int, folder: _Folder) -> _Content:
    path = os.path.join(root, *folder.parts)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    images, children, ignored = [], [], Counter[str]()
    place, links_to_folders, extensions = Path(path), 0, listed_extensions(version)
    # A link back up would never end.
    for entry in [] if identity in folder.ancestors else list(os.scandir(path)):
        name = entry.name
        if is_hidden(name):
            continue
        if is_folder(entry):
            links_to_folders += entry.is_symlink()
            children.append(_Folder((*folder.parts, name), folder.ancestors | {identity}))
        elif _is_special(entry):
            continue  # A pipe or a device. A dangling link stays, to be named as broken.
        elif name.lower().endswith(extensions) or (
            "." not in name and looks_like_image(entry.path, version)
        ):
            images.append(name)
        else:
            ignored[heading_of(place, name)] += 1
    encoded = [os.fsencode(name) for name in sorted(images, key=composed)]
    lengths = np.fromiter(map(len, encoded), np.uint16)
    return _Content(b"".join(encoded), lengths, ignored, children, identity, links_to_folders)


def _is_special(entry: os.DirEntry[str]) -> bool:
    try:
        return not entry.is_file() and os.path.exists(entry)
    except OSError:  # A link to itself.
        return False


class _PathCount:
    """Ends a listing in which links to further links multiply the paths to a folder.

    Every path is listed, since some data sets repeat a folder on purpose. Links that do not
    multiply add one path each, so any number of those is allowed.
    """

    def __init__(self) -> None:
        self._paths = Counter[tuple[int, int]]()
        self._links = 0

    def add(self, root: str, folder: _Folder, content: _Content) -> None:
        self._paths[content.identity] += 1
        paths = self._paths[content.identity]
        if paths == 1:
            self._links += content.links_to_folders
        if paths - self._links > limits.PATHS_TO_A_FOLDER.most:
            raise limits.PATHS_TO_A_FOLDER.exceeded(real_path(os.path.join(root, *folder.parts)))


def _scan_all(root: str, version: int, folders: list[_Folder]) -> Iterator[_Content]:
    """Threads hide a network file system's delays, but on a quick disk they only take turns."""
    began, computed = time.monotonic(), time.thread_time()
    for done, folder in enumerate(folders):
        busy = time.thread_time() - computed
        if time.monotonic() - began > _PATIENCE_SECONDS + 3 * busy:
            with ThreadPoolExecutor(IO_THREADS) as threads:
                yield from threads.map(functools.partial(_scan, root, version), folders[done:])
            return
        yield _scan(root, version, folder)


def _walk(root: str, version: int) -> Listing:
    found: dict[tuple[str, ...], _Content] = {}
    level, count, told = [_Folder((), frozenset())], 0, time.monotonic()
    paths = _PathCount()
    while level:
        for folder, content in zip(level, _scan_all(root, version, level), strict=True):
            paths.add(root, folder, content)
            found[folder.parts] = content
            count += len(content.name_lengths)
            if time.monotonic() > told + _SECONDS_BETWEEN_LINES:
                say(f"listing {root}: {count:,} images so far")
                told = time.monotonic()
        level = [child for folder in level for child in found[folder.parts].children]
    order = sorted(found, key=folder_order)
    contents = [found[parts] for parts in order]
    counts = [len(content.name_lengths) for content in contents]
    files = FileList(
        root,
        ["/".join(parts) for parts in order],
        np.repeat(np.arange(len(order), dtype=np.int32), counts),
        np.frombuffer(b"".join(content.names for content in contents), np.uint8),
        np.cumsum(np.concatenate([content.name_lengths for content in contents]), dtype=np.int64),
        np.zeros(count, np.int32),
    )
    return Listing(files, dict(sum((content.ignored for content in contents), Counter[str]())))

"""Listing the images in and below a folder, without hidden and side files."""

import functools
import os
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileList
from ringdance.data.files.list_cache import IO_THREADS, Listing, cached
from ringdance.data.pixels.decoding import looks_like_image
from ringdance.disk import limits
from ringdance.disk.paths import real_path
from ringdance.disk.walking import is_folder
from ringdance.utils import say

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "desktop.ini", "icon\r"),
}
_SECONDS_BETWEEN_LINES = 10
_PATIENCE_SECONDS = 0.2


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS) and not is_hidden(name)


def composed(name: str) -> str:
    """macOS writes an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if is_folder(e) and not is_hidden(e.name))


def holds_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(is_image_name(entry.name) for entry in entries)


def list_images(folder: Path) -> Listing:
    """The images in the order of their paths, with every folder as a container, "" the first.

    The facts count the other files by extension.
    """
    return cached(folder, lambda: _walk(str(real_path(folder))))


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


def _scan(root: str, folder: _Folder) -> _Content:
    path = os.path.join(root, *folder.parts)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    images, children, ignored = [], [], Counter[str]()
    links_to_folders = 0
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
        elif name.lower().endswith(IMAGE_EXTENSIONS) or (
            "." not in name and looks_like_image(entry.path)
        ):
            images.append(name)
        else:
            ignored[os.path.splitext(name)[1].lower() or "no extension"] += 1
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


def _scan_all(root: str, folders: list[_Folder]) -> Iterator[_Content]:
    """Threads hide a network file system's delays, but on a quick disk they only take turns."""
    began, computed = time.monotonic(), time.thread_time()
    for done, folder in enumerate(folders):
        busy = time.thread_time() - computed
        if time.monotonic() - began > _PATIENCE_SECONDS + 3 * busy:
            with ThreadPoolExecutor(IO_THREADS) as threads:
                yield from threads.map(functools.partial(_scan, root), folders[done:])
            return
        yield _scan(root, folder)


def _walk(root: str) -> Listing:
    found: dict[tuple[str, ...], _Content] = {}
    level, count, told = [_Folder((), frozenset())], 0, time.monotonic()
    paths = _PathCount()
    while level:
        for folder, content in zip(level, _scan_all(root, level), strict=True):
            paths.add(root, folder, content)
            found[folder.parts] = content
            count += len(content.name_lengths)
            if time.monotonic() > told + _SECONDS_BETWEEN_LINES:
                say(f"listing {root}: {count:,} images so far")
                told = time.monotonic()
        level = [child for folder in level for child in found[folder.parts].children]
    order = sorted(found, key=lambda parts: (tuple(map(composed, parts)), parts))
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

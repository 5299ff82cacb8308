"""The image files that a table may name, as one list, whatever folders they come from."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileList
from ringdance.data.files.file_names import composed
from ringdance.data.files.split_names import is_images_name, is_mask_name, plain_role
from ringdance.data.files.zips import Place
from ringdance.data.tables import file_keys
from ringdance.data.tables.cells import TEXT, Texts, texts_of
from ringdance.data.tables.split_codes import NONE, split_of
from ringdance.utils import printable

Parts = tuple[str, ...]

_SMALL_COPIES = ("thumbnails", "thumbnail", "thumbs")


class Pool(NamedTuple):
    """The images in and below `place`. `split` is `NONE` unless a flag has named it as a split."""

    place: Place
    files: FileList
    split: int = NONE


def parts_of(place: Place) -> Parts:
    return tuple(composed(os.path.abspath(str(place))).split(os.sep))


class Images:
    """The files of all pools, one after another. `folder_of[i]` numbers the folder of file i.

    For each folder, `paths` has its whole path, `inner_paths` the part below its pool, and
    `splits` the split that its pool or its name says. `is_used` is false for one that is empty, or
    that a later pool lists too.
    """

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = list(pools)
        self.paths: list[Parts] = []
        self.inner_paths: list[Parts] = []
        folder_of, splits, is_repeated = [], [], []
        roots = [parts_of(pool.place) for pool in pools]
        split_of_name = functools.cache(split_of)
        for number, (pool, root) in enumerate(zip(pools, roots, strict=True)):
            folder_of.append(pool.files.container + np.int32(len(self.paths)))
            within = [other for other in roots[number + 1 :] if other[: len(root)] == root]
            for container in pool.files.containers:
                inner = tuple(composed(container).split("/")) if container else ()
                path = (*root, *inner)
                self.paths.append(path)
                self.inner_paths.append(inner)
                splits.append(pool.split or next(filter(None, map(split_of_name, inner)), NONE))
                is_repeated.append(any(path[: len(other)] == other for other in within))
        self.folder_of: NDArray[np.int32] = np.concatenate(folder_of)
        self.splits = np.array(splits, np.int8)
        self.sizes = np.bincount(self.folder_of, minlength=len(self.paths))
        self.is_used = (self.sizes > 0) & ~np.array(is_repeated, bool)
        self.starts = np.cumsum([0, *(len(pool.files) for pool in pools)])
        self.names = pa.chunked_array([_names(pool.files) for pool in pools], TEXT).combine_chunks()

    def __len__(self) -> int:
        return len(self.folder_of)

    def __str__(self) -> str:
        return printable(" or ".join(str(pool.place) for pool in self.pools))

    def shown(self, file: int) -> str:
        """Name a file for a message."""
        path = "/".join([*self.inner_paths[self.folder_of[file]], self.names[int(file)].as_py()])
        if len(self.pools) > 1:
            pool = self.pools[int(np.searchsorted(self.starts, file, side="right")) - 1]
            path = f"{pool.place}/{path}"
        return printable(path)

    def below(self, place: Place) -> NDArray[np.bool_]:
        """Return which folders are `place` or lie below it."""
        top = parts_of(place)
        return self.is_used & np.array([path[: len(top)] == top for path in self.paths], bool)

    def naming(self, cells: Texts) -> int:
        """Count how many different files `cells` name, in any folder and spelling."""
        keys = file_keys.bare(file_keys.without_upload_prefix(file_keys.split_paths(cells)))
        found = self.loose_stems.filter(pc.is_in(self.loose_stems, keys))
        return len(pc.unique(found))

    @functools.cached_property
    def sorted_by_class(self) -> NDArray[np.bool_]:
        """Which folders are those of --val-dir or --test-dir, if that has only class folders."""
        is_sorted = []
        start = 0
        for pool in self.pools:
            own = range(start, start + len(pool.files.containers))
            paths = [self.inner_paths[folder] for folder in own if self.is_used[folder]]
            has_classes = all(paths) and not all(is_images_name(path[-1]) for path in paths)
            is_sorted += [bool(pool.split) and has_classes] * len(own)
            start = own.stop
        return np.array(is_sorted, bool)

    @functools.cached_property
    def stems(self) -> Texts:
        return file_keys.stems(self.names)

    @functools.cached_property
    def loose_stems(self) -> Texts:
        return file_keys.loose_stems(self.stems)

    @functools.cached_property
    def mask_depths(self) -> NDArray[np.int64]:
        """How many levels of each folder's path a cell must spell out, to name a file in it.

        That is 0, except for masks and thumbnails, which have the names of the images beside them.
        """
        beside_images = set()
        for inner in self.inner_paths:
            if inner and (is_images_name(inner[-1]) or plain_role(inner[-1])):
                beside_images.add(inner[:-1])
        depths = np.zeros(len(self.paths), np.int64)
        is_side = functools.cache(lambda name: is_mask_name(name) or name.lower() in _SMALL_COPIES)
        for folder, inner in enumerate(self.inner_paths):
            for level, name in enumerate(inner):
                if inner[:level] in beside_images and is_side(name):
                    depths[folder] = len(inner) - level
        return depths


def _names(files: FileList) -> Texts:
    """The names share the list's memory."""
    offsets = np.concatenate([np.zeros(1, np.int64), files.name_ends])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(files.names)]
    names = pa.Array.from_buffers(pa.large_binary(), len(files), buffers)
    try:
        return names.cast(TEXT)
    except pa.ArrowInvalid:  # A name in another encoding must not hide the others.
        return texts_of([name.decode(errors="replace") for name in names.to_pylist()])

"""Which file each row of a table names.

Names are compared exactly first, and what is left over then ever more loosely. A cell's folders
count as far as they exist here, so the path on another machine does no harm.
"""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.files.file_names import composed
from ringdance.data.tables import file_keys
from ringdance.data.tables.cells import Texts, are_image_names, matches, quoted, to_numpy
from ringdance.data.tables.images import Images, Parts, parts_of
from ringdance.data.tables.split_codes import TRAIN
from ringdance.data.tables.table import Column, Table
from ringdance.utils import UserError

NO_FILE = -1


class _Scopes(NamedTuple):
    """A row names a file only if their folders have the same number. -1 is never the same."""

    of_row_folders: NDArray[np.int64]
    of_folders: NDArray[np.int64]


class _Sides(NamedTuple):
    """The rows and files that a comparison is about, and a number for each that may be equal."""

    rows: NDArray[np.int64]
    row_keys: NDArray[np.integer]
    files: NDArray[np.int64]
    file_keys: NDArray[np.integer]


class _Ambiguous(Exception):
    def __init__(self, row: int, files: NDArray[np.int64], count: int) -> None:
        self.row, self.files, self.count = row, files, count


def match_files(
    table: Table,
    column: Column,
    images: Images,
    splits: NDArray[np.int8] | None = None,
    is_local: bool = False,
) -> NDArray[np.int64]:
    """Return the number of each row's file, or `NO_FILE`.

    A table that `is_local` names only files in or below its own folder.
    Where several files have one name, the rows' `splits` or the table's own place may choose among
    them. That is decided for the whole table, so that a missing file never leads to its namesake.
    """
    paths = file_keys.split_paths(column.cells)
    folders = [_parts(folder) for folder in paths.folders.values.to_pylist()]
    allowed = images.is_used
    if is_local and not matches(paths.folders.values, r"^\.\.").any():
        allowed = _near(table, images)
    scopes = list(_scopes(folders, images, allowed))
    try:
        return _Matcher(paths, images, scopes).run()
    except _Ambiguous as error:
        first = error
    matchers = []
    if splits is not None and splits.any():
        matchers.append(_Matcher(paths, images, scopes, splits))
    unsorted = allowed & ~images.sorted_by_class
    if (unsorted != allowed).any():
        matchers.append(_Matcher(paths, images, list(_scopes(folders, images, unsorted))))
    matchers.append(_Matcher(paths, images, [_beside(table, paths.folders.values, images)]))
    for matcher in matchers:
        try:
            found = matcher.run()
        except _Ambiguous:
            continue
        if 2 * np.count_nonzero(found != NO_FILE) > max(first.count, len(found) // 2):
            return found
    raise UserError(
        f"In {table.cite(first.row)}, {quoted(column[first.row])} may be "
        f"{images.shown(first.files[0])} or {images.shown(first.files[1])}.\n"
        "Write each file's folder and whole name in the table, or name the folder that holds the "
        "images with --train-dir."
    )


def _near(table: Table, images: Images) -> NDArray[np.bool_]:
    """A table at the top of the data is also for --val-dir and --test-dir, wherever they lie."""
    below = images.below(table.place.parent)
    top, folder = parts_of(images.pools[0].place), parts_of(table.place.parent)
    is_at_top = top[: len(folder)] == folder
    return below if below.any() and not is_at_top else images.is_used


def _parts(folder: str) -> Parts:
    return tuple(part for part in composed(folder).split("/") if part not in ("", ".", ".."))


def _scopes(folders: list[Parts], images: Images, allowed: NDArray[np.bool_]) -> Iterator[_Scopes]:
    """Match each of the rows' folders by as many of its last levels as any folder here has."""
    candidates = np.flatnonzero(allowed).tolist()
    paths = images.paths
    if any(folders):
        folded = [_folded(path) for path in paths]
        if len(set(folded)) == len(set(paths)):  # Otherwise there are both Cat/ and cat/.
            paths, folders = folded, [_folded(folder) for folder in folders]
    is_open = np.ones(len(folders), bool)
    deepest = min(max(map(len, folders), default=0), max(map(len, paths)))
    for depth in range(deepest, -1, -1):
        numbers: dict[Parts, int] = {}
        of_folders = np.full(len(paths), -1)
        for folder in candidates:
            if images.mask_depths[folder] <= depth <= len(paths[folder]):
                end = paths[folder][len(paths[folder]) - depth :]
                of_folders[folder] = numbers.setdefault(end, len(numbers))
        ends = (parts[len(parts) - depth :] if len(parts) >= depth else ("",) for parts in folders)
        of_row_folders = np.array([numbers.get(end, -1) for end in ends], np.int64)
        of_row_folders[~is_open] = -1
        is_open &= of_row_folders < 0
        if (of_row_folders >= 0).any():
            yield _Scopes(of_row_folders, of_folders)


def _folded(path: Parts) -> Parts:
    return tuple(part.casefold() for part in path)


def _beside(table: Table, folders: Texts, images: Images) -> _Scopes:
    """Take each path to begin exactly at the table's own folder."""
    numbers = {path: number for number, path in enumerate(images.paths) if images.is_used[number]}
    base = os.sep.join(parts_of(table.place.parent))
    whole = (os.path.normpath(os.path.join(base, composed(each))) for each in folders.to_pylist())
    of_row_folders = np.array([numbers.get(tuple(path.split(os.sep)), -1) for path in whole])
    return _Scopes(of_row_folders, np.arange(len(images.paths)))


class _Matcher:
    """One attempt at all rows. Raises `_Ambiguous` if a row fits two files equally well."""

    def __init__(
        self,
        paths: file_keys.Paths,
        images: Images,
        scopes: list[_Scopes],
        splits: NDArray[np.int8] | None = None,
    ) -> None:
        self._paths, self._images, self._scopes, self._splits = paths, images, scopes, splits

    def run(self) -> NDArray[np.int64]:
        images, names = self._images, self._paths.names
        self._found = np.full(len(names), NO_FILE)
        self._is_free = images.is_used[images.folder_of]
        is_whole = are_image_names(names)
        is_stem = ~is_whole & to_numpy(pc.not_equal(names, ""))
        self._compare(names, is_whole, _same, lambda free: _chosen(images.names, free))
        self._compare(names, is_stem, _same, lambda free: _chosen(images.stems, free))
        original = file_keys.without_upload_prefix(self._paths)
        if original is not names:
            self._compare(original, is_whole, _same, lambda free: _chosen(images.names, free))
        self._compare(original, is_whole, file_keys.loose, self._loose_names)
        self._compare(original, is_stem, file_keys.loose_stems, self._loose_stems)
        # If most names have the right extension, then a.png is not what a missing a.jpg means.
        if 2 * np.count_nonzero(self._found != NO_FILE) < np.count_nonzero(is_whole | is_stem):
            self._compare(original, is_whole | is_stem, file_keys.bare, self._loose_stems)
        return self._found

    def _loose_names(self, is_free: NDArray[np.bool_]) -> Texts:
        return file_keys.loose(_chosen(self._images.names, is_free))

    def _loose_stems(self, is_free: NDArray[np.bool_]) -> Texts:
        return _chosen(self._images.loose_stems, is_free)

    def _compare(
        self,
        names: Texts,
        is_wanted: NDArray[np.bool_],
        keys_of_names: Callable[[Texts], Texts],
        keys_of_files: Callable[[NDArray[np.bool_]], Texts],
    ) -> None:
        """Match the wanted rows that have no file yet with the files that have no row yet."""
        is_open = is_wanted & (self._found == NO_FILE)
        if not is_open.any() or not self._is_free.any():
            return
        of_rows, of_files = keys_of_names(_chosen(names, is_open)), keys_of_files(self._is_free)
        # Hashing is most of the work, and is in vain for numbers that have lost their zeros.
        lengths = pc.unique(pc.binary_length(of_files))
        may_fit = to_numpy(pc.is_in(pc.binary_length(of_rows), lengths))
        row_keys, keys = _numbers(_chosen(of_rows, may_fit), of_files)
        rows, files = np.flatnonzero(is_open)[may_fit], np.flatnonzero(self._is_free)
        for scopes in self._scopes:
            self._take(self._within(_Sides(rows, row_keys, files, keys), scopes))

    def _within(self, sides: _Sides, scopes: _Scopes) -> _Sides:
        """Keep what is still open in `scopes`, with keys that are equal only within one scope."""
        folders = self._images.folder_of[sides.files]
        row_scopes = scopes.of_row_folders[self._paths.folders.codes[sides.rows]]
        file_scopes = scopes.of_folders[folders]
        has_row = (row_scopes >= 0) & (self._found[sides.rows] == NO_FILE)
        has_file = (file_scopes >= 0) & (sides.file_keys >= 0) & self._is_free[sides.files]
        if self._splits is not None:
            # A split with no folder of its own is a part of the training folder.
            folder_splits = np.maximum(self._images.splits, TRAIN)
            row_splits = self._splits[sides.rows]
            has_folder = np.isin(row_splits, folder_splits[self._images.is_used])
            row_scopes = 8 * row_scopes + np.where(has_folder, row_splits, TRAIN)
            file_scopes = 8 * file_scopes + folder_splits[folders]
        row_keys, keys = sides.row_keys[has_row], sides.file_keys[has_file]
        if scopes.of_folders.max() > 0 or self._splits is not None:
            row_keys, keys = _numbers(
                pa.array(row_scopes[has_row] * len(sides.rows) + row_keys),
                pa.array(file_scopes[has_file] * len(sides.rows) + keys),
            )
        return _Sides(sides.rows[has_row], row_keys, sides.files[has_file], keys)

    def _take(self, sides: _Sides) -> None:
        is_named = sides.file_keys >= 0
        files, keys = sides.files[is_named], sides.file_keys[is_named]
        key_count = max(sides.row_keys.max(initial=0), keys.max(initial=0)) + 1
        is_ambiguous = np.bincount(keys, minlength=key_count)[sides.row_keys] > 1
        if is_ambiguous.any():
            first = is_ambiguous.argmax()
            namesakes = files[keys == sides.row_keys[first]]
            raise _Ambiguous(sides.rows[first], namesakes, int(is_ambiguous.sum()))
        file_of_key = np.full(key_count, NO_FILE)
        file_of_key[keys] = files
        found = file_of_key[sides.row_keys]
        self._found[sides.rows] = found
        self._is_free[found[found != NO_FILE]] = False


def _numbers(of_rows: Texts, of_files: Texts) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Give equal keys equal numbers, below the number of rows. A key that no row has gets -1."""
    keys = pa.chunked_array([of_rows, of_files])
    if 2 * len(of_rows) < len(of_files):  # Then a table of the rows' keys alone is quicker.
        both = to_numpy(pc.index_in(keys, value_set=of_rows).fill_null(-1))
    else:
        encoded = keys.dictionary_encode().chunks
        both = to_numpy(pa.chunked_array([chunk.indices for chunk in encoded], pa.int32()))
        both[both > both[: len(of_rows)].max(initial=-1)] = -1
    return both[: len(of_rows)], both[len(of_rows) :]


def _chosen(texts: Texts, is_chosen: NDArray[np.bool_]) -> Texts:
    return texts if is_chosen.all() else texts.filter(is_chosen)


def _same(names: Texts) -> Texts:
    return names

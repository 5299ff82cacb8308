"""Notes on the rows and files that are left out or merged, and on doubtful classes."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import UNSEEN_LABELS
from ringdance.data.files.remarks import similar_names
from ringdance.data.tables.cells import quoted
from ringdance.data.tables.images import Images, Parts
from ringdance.data.tables.parts import examples
from ringdance.data.tables.rows import Rows
from ringdance.utils import printable, some_of

_EXAMPLES = 5
_NO_LABEL = {"na", "none", "?", "-", "unlabeled", "unlabelled", "-1"}


def files_without_row(rows: Rows, images: Images) -> list[str]:
    """A folder in which no file has a row is named as a whole."""
    is_left = images.is_used[images.folder_of]
    is_left[rows.files] = False
    left = np.bincount(images.folder_of[is_left], minlength=len(images.paths))
    with_rows: set[Parts] = set()
    for folder in np.flatnonzero(images.is_used & (left < images.sizes)).tolist():
        path = images.paths[folder]
        with_rows.update(path[:depth] for depth in range(len(path) + 1))
    counts = Counter[str]()
    is_whole = np.zeros(len(images.paths), bool)
    for folder in np.flatnonzero(left).tolist():
        path, inner = images.paths[folder], images.inner_paths[folder]
        if inner and path not in with_rows:
            start = len(path) - len(inner)
            end = next(n for n in range(start + 1, len(path) + 1) if path[:n] not in with_rows)
            counts["/".join(path[start:end])] += int(left[folder])
            is_whole[folder] = True
    notes = []
    files = np.flatnonzero(is_left & ~is_whole[images.folder_of])
    if len(files):
        names = examples([images.shown(file) for file in files[:_EXAMPLES]], len(files))
        notes.append(f"{len(files):,} image(s) have no row, and are left out: {names}")
    if counts:
        names = some_of([f"{printable(name)}/ ({count:,})" for name, count in counts.items()])
        notes.append(f"no image in these folders has a row, so they are left out: {names}")
    return notes


def some_rows(rows: Rows, is_meant: NDArray[np.bool_], what: str) -> list[str]:
    """Count the rows that `what` is said of, and name the first."""
    meant = np.flatnonzero(is_meant)
    if not len(meant):
        return []
    first = f"{quoted(rows.name(meant[0]))} in {rows.cite(meant[0])}"
    return [f"{len(meant):,} row(s) {what}, such as {first}"]


def repeats(rows: Rows, is_kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return which of the kept rows name a file that an earlier one has named."""
    kept = np.flatnonzero(is_kept)
    first = np.zeros(rows.files.max() + 1, np.int64)
    first[rows.files[kept[::-1]]] = kept[::-1]
    return is_kept & (first[rows.files] != np.arange(len(rows)))


def doubtful_classes(classes: list[str], in_training: NDArray[np.bool_]) -> list[str]:
    notes = [printable(note) for note in similar_names(classes)]
    blanks = [name for name in classes if name.lower() in _NO_LABEL]
    if blanks and len(classes) > 2:
        notes.append(
            f"{quoted(blanks[0])} is taken for a class. If it means that there is no label, add "
            f"--ignore-labels={blanks[0]}"
        )
    unseen = np.flatnonzero(~in_training)
    if in_training.any() and len(unseen):
        names = [quoted(classes[label]) for label in unseen[:_EXAMPLES]]
        notes.append(f"{UNSEEN_LABELS} {examples(names, len(unseen))}")
    return notes

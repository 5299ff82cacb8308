"""What the rows say of each file: its label, its split and its group. Rows must agree."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.label_sets import LabelSets
from ringdance.data.tables.cells import numbered, quoted, tidied, to_numpy
from ringdance.data.tables.images import Images
from ringdance.data.tables.label_columns import ASK_FOR_MULTI_LABEL
from ringdance.data.tables.labels import Labels
from ringdance.data.tables.parts import examples
from ringdance.data.tables.rows import Rows, disagreeing
from ringdance.data.tables.split_cells import unknown_split
from ringdance.data.tables.split_codes import EVAL, NAMES, NONE, TEST, TRAIN, UNLABELLED, VAL
from ringdance.utils import UserError, printable

_EXAMPLES = 5


def single_labels(
    rows: Rows, labels: Labels, classes: NDArray[np.int32], file_count: int
) -> NDArray[np.int32]:
    """Return each file's class, or -1. `classes` has the number of each of `labels`."""
    files = rows.files[labels.rows]
    conflict = disagreeing(files, classes)
    if conflict:
        one, other = conflict
        raise UserError(
            f"In {rows.cite(labels.rows[one], labels.rows[other])}, "
            f"{quoted(rows.name(labels.rows[one]))} is both {quoted(labels.names[one])} and "
            f"{quoted(labels.names[other])}.\n{ASK_FOR_MULTI_LABEL} Otherwise keep only one."
        )
    of_files = np.full(file_count, -1, np.int32)
    of_files[files] = classes
    return of_files


def label_sets(
    files: NDArray[np.int64], classes: NDArray[np.int32], is_kept: NDArray[np.bool_]
) -> tuple[NDArray[np.int32], LabelSets]:
    """Return the number of each kept file's set, and the sets. `files[i]` has `classes[i]`."""
    pairs = np.sort(files << 32 | classes)
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    members = (pairs & 0xFFFFFFFF).astype(np.int32)
    counts = np.bincount(pairs >> 32, minlength=len(is_kept))[is_kept]
    # As strings of bytes, equal sets are found by hashing. They are numbered in the files' order.
    ends = np.concatenate([[0], np.cumsum(counts)]) * members.itemsize
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(members)]
    encoded = pa.Array.from_buffers(pa.large_binary(), len(counts), buffers).dictionary_encode()
    of_files = np.full(len(is_kept), -1, np.int32)
    of_files[is_kept] = to_numpy(encoded.indices)
    _, offsets, content = encoded.dictionary.buffers()
    starts = np.frombuffer(offsets, np.int64, len(encoded.dictionary) + 1) // members.itemsize
    return of_files, LabelSets(starts, np.frombuffer(content, np.int32, starts[-1]).copy())


def file_splits(
    rows: Rows, is_kept: NDArray[np.bool_], images: Images, by_folders: bool, notes: list[str]
) -> NDArray[np.int8]:
    """Return the split of each file, which is `NONE` for those without a kept row.

    With `by_folders`, the images' folders give the splits where no table does.
    """
    kept = np.flatnonzero(is_kept)
    files, splits = rows.files[kept], rows.splits[kept]
    has_column = np.repeat([bool(part.split) for part in rows.parts], np.diff(rows.starts))[kept]
    is_unknown = has_column & (splits == NONE)
    if is_unknown.any():
        part, position = rows.origin(kept[is_unknown.argmax()])
        assert part.split
        raise unknown_split(part.table, part.split, position)
    if by_folders and not splits.any():
        splits = _by_folders(images.splits[images.folder_of[files]], notes)
    splits[splits == NONE] = TRAIN
    splits[splits == EVAL] = TEST if (splits == VAL).any() else VAL
    conflict = disagreeing(files, splits)
    if conflict:
        one, other = conflict
        raise UserError(
            f"In {rows.cite(kept[one], kept[other])}, {quoted(rows.name(kept[one]))} is for both "
            f"{NAMES[splits[one]]} and {NAMES[splits[other]]}.\n"
            "Give each image one split, or choose one table with --labels."
        )
    of_files = np.zeros(len(images), np.int8)
    of_files[files] = splits
    _follow_flags(of_files, images, notes)
    return of_files


def _by_folders(splits: NDArray[np.int8], notes: list[str]) -> NDArray[np.int8]:
    """Folders give the splits only if all are named so, since train/ may also be a class."""
    present = set(np.flatnonzero(np.bincount(splits)).tolist())
    if present > {TRAIN} and not present & {NONE, UNLABELLED}:
        notes.append("the splits are those of the images' folders")
        return splits
    return np.zeros_like(splits)


def _follow_flags(splits: NDArray[np.int8], images: Images, notes: list[str]) -> None:
    """--val-dir and --test-dir hold all of their split, and nothing else."""
    ends = zip(images.pools, images.starts, images.starts[1:], strict=False)
    flagged = [(pool, start, end) for pool, start, end in ends if pool.split]
    for pool, start, end in flagged:
        own = splits[start:end]
        own[own != NONE] = pool.split
    for pool, start, end in flagged:
        is_replaced = splits == pool.split
        is_replaced[start:end] = False
        splits[is_replaced] = NONE
        if is_replaced.any():
            notes.append(
                f"{is_replaced.sum():,} {NAMES[pool.split]} image(s) of the table are left out, "
                f"since {printable(str(pool.place))} takes their place"
            )


def file_groups(
    rows: Rows, is_kept: NDArray[np.bool_], splits: NDArray[np.int8], notes: list[str]
) -> NDArray[np.int32]:
    """Number the groups in the order of the files, so that the order of rows does not matter."""
    cells = rows.cells(lambda part: part.group)
    # To take P01 and p01 for one subject costs little, and to part them might leak.
    subjects = cells.with_values(pc.utf8_lower(tidied(cells.values)))
    named = np.flatnonzero(is_kept & ~subjects.is_among([""]))
    files, codes = rows.files[named], subjects.codes[named]
    conflict = disagreeing(files, codes)
    if conflict:
        one, other = (named[position] for position in conflict)
        raise UserError(
            f"In {rows.cite(one, other)}, {quoted(rows.name(one))} is in the groups "
            f"{quoted(cells[one])} and {quoted(cells[other])}.\nGive each image one group."
        )
    keys = len(subjects.values) + np.arange(len(splits))
    keys[files] = codes
    is_used = splits != NONE
    alone = np.count_nonzero(is_used & (keys >= len(subjects.values)))
    if alone:
        notes.append(f"{alone:,} image(s) have no group, so each is a group of its own")
    occurs = np.zeros((len(subjects.values), TEST + 1), bool)
    occurs[codes, splits[files]] = True
    shared = np.flatnonzero(occurs[:, TRAIN:].sum(axis=1) > 1)
    if len(shared):
        names = [quoted(cells[named[(codes == code).argmax()]]) for code in shared[:_EXAMPLES]]
        notes.append(
            f"{len(shared):,} group(s) have images in two of the given splits, which flatters the "
            f"scores: {examples(names, len(shared))}. To have the splits drawn by group, give one "
            "table and --split-column none"
        )
    groups = np.zeros(len(splits), np.int32)
    groups[is_used] = numbered(keys[is_used])
    return groups

"""The steps from tables and folders to labelled lists of files."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ringdance.data.files.class_map import are_wnids, class_order, numbers_under
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.files.listing import list_images
from ringdance.data.files.passed_over import unread_notes, why_no_images
from ringdance.data.files.zips import Place
from ringdance.data.tables import file_keys, file_values, remarks
from ringdance.data.tables.cells import quoted
from ringdance.data.tables.choosing import HELD_OUT, Choice, Chooser, names_no_image
from ringdance.data.tables.finding import is_table_name
from ringdance.data.tables.images import Images, Pool
from ringdance.data.tables.label_columns import ASK_FOR_MULTI_LABEL
from ringdance.data.tables.labels import read_labels, without_ignored
from ringdance.data.tables.layout import Layout
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.parts import part_of_class_folders, read_parts
from ringdance.data.tables.reading import read_tables
from ringdance.data.tables.rows import Rows
from ringdance.data.tables.split_codes import NONE, TEST, TRAIN, VAL
from ringdance.data.tables.table import Table
from ringdance.utils import UserError, printable

_CELLS_TRIED = 20


def label_images(layout: Layout, options: TableOptions, val_only: bool) -> FileData | None:
    """Read the tables of `layout`. Returns None if none is required, and none labels the images."""
    data = _label_images(layout, options, val_only)
    pa.default_memory_pool().release_unused()  # It would keep the tables' memory for the whole run.
    return data


def _label_images(layout: Layout, options: TableOptions, val_only: bool) -> FileData | None:
    named = read_tables(layout.named, options.typed_columns) if layout.named else []
    if layout.is_guessed and isinstance(layout.folder, Path):
        layout = replace(layout, folder=_folder_named_by(named[0]) or layout.folder)
    images, listing_notes = _list(layout)
    chooser = Chooser(images, options)
    if named:
        candidates = chooser.candidates(named, is_named=True)
        for place in layout.found:
            chooser.pass_over(place)
    else:
        candidates = chooser.candidates(chooser.read(layout.found))
    if not candidates:
        # One class's folder can be evaluated, whatever table lies beside it.
        if not layout.is_required and (val_only or chooser.failure is None):
            return None
        raise chooser.failure or UserError(
            f"No table in {images} labels its images.\nName one with --labels."
        )
    choices = chooser.choose(candidates)
    # Otherwise a fault in train.csv would leave val.csv to be trained on.
    if chooser.training_failure and choices[0].split in HELD_OUT and not val_only:
        raise chooser.training_failure
    if layout.val_labels:
        choices += _val_choices(layout.val_labels, images, options)

    notes: list[str] = []
    parts = read_parts(choices, chooser, images, options, notes)
    for part in parts:
        is_needed = part is parts[0] or part.table.place == layout.val_labels
        if is_needed and not len(part.files):
            raise names_no_image(part.table, part.image, images)
    for number, pool in enumerate(images.pools):
        start, end = images.starts[number : number + 2]
        if pool.split and not any(((start <= p.files) & (p.files < end)).any() for p in parts):
            parts.append(part_of_class_folders(images, number))
            notes.append(f"the labels of {printable(str(pool.place))} are its folders' names")
    rows = Rows(parts)
    notes += remarks.files_without_row(rows, images)
    data = _labelled(rows, images, options, notes)
    if layout.folder and not val_only:
        _check_trainable(data, parts[0].table)
    return replace(data, notes=(*notes, *chooser.notes, *listing_notes))


def _val_choices(place: Place, images: Images, options: TableOptions) -> list[Choice]:
    """The user has named this table with --val-labels, so it is never passed over."""
    chooser = Chooser(images, options)
    found = chooser.candidates(read_tables(place, options.typed_columns), is_named=True)
    if chooser.failure and not found:
        raise chooser.failure
    return [replace(choice, split=VAL) for choice in found]


def _folder_named_by(table: Table) -> Path | None:
    """The folder of the images, if the table's paths lead out of its own folder, and exist."""
    base = os.path.abspath(str(table.place.parent))
    for column in table.columns:
        cells = [cell.replace("\\", "/") for cell in column.sample[:_CELLS_TRIED].to_pylist()]
        paths = [os.path.abspath(os.path.join(base, cell)) for cell in cells if "/" in cell]
        if not any(os.path.isfile(path) and not Path(path).is_relative_to(base) for path in paths):
            continue
        names = file_keys.split_paths(column.cells).folders.values.to_pylist()
        folders = [os.path.abspath(os.path.join(base, name)) for name in names if name]
        common = Path(os.path.commonpath(list(filter(os.path.isdir, folders)) or [base]))
        if len(common.parts) < 2:
            raise UserError(
                f"The images of {table} have no folder in common.\n"
                "Link their folders into one, and name that as DATA and the table with --labels."
            )
        return common
    return None


def _list(layout: Layout) -> tuple[Images, list[str]]:
    places: dict[int, Place] = {NONE: layout.folder} if layout.folder else {}
    pools, notes = [], []
    for split, place in (places | layout.held_out).items():
        files, ignored = list_images(place)
        if not len(files):
            raise UserError(
                f"{printable(str(place))} has no images.{why_no_images(place)}\n"
                "Name the images' folder as DATA, and the table with --labels."
            )
        pools.append(Pool(place, files, split))
        others = Counter({kind: n for kind, n in ignored.items() if not is_table_name(f"a{kind}")})
        notes += unread_notes(place, others)
    return Images(pools), notes


def _labelled(rows: Rows, images: Images, options: TableOptions, notes: list[str]) -> FileData:
    labels = read_labels(rows, options, notes)
    labels, is_ignored = without_ignored(labels, len(rows), options.ignore_labels, notes)
    is_labelled = np.zeros(len(rows), bool)
    is_labelled[labels.rows] = True
    is_kept = _kept_rows(rows, is_labelled, is_ignored, options.multi_label, notes)
    splits = file_values.file_splits(rows, is_kept, images, not options.ignores_splits, notes)
    labels = labels.take(splits[rows.files[labels.rows]] != NONE)
    names = labels.names.values.to_pylist()
    if not names:
        raise UserError(
            f"No row of {rows.parts[0].table} with a file has a label that is used.\n"
            "Name the right column with --label-column, and check --ignore-labels."
        )
    classes = class_order(names)
    numbers = numbers_under(names, classes)[labels.names.codes]
    label_sets = None
    if options.multi_label:
        files = rows.files[labels.rows]
        of_files, label_sets = file_values.label_sets(files, numbers, splits != NONE)
    else:
        of_files = file_values.single_labels(rows, labels, numbers, len(images))
    repeats = remarks.repeats(rows, is_kept)
    notes += remarks.some_rows(rows, repeats, "are merged with an earlier row for the same image")
    in_training = np.zeros(len(classes), bool)
    in_training[numbers[splits[rows.files[labels.rows]] == TRAIN]] = True
    notes += remarks.doubtful_classes(classes, in_training)
    groups = file_values.file_groups(rows, is_kept, splits, notes) if options.group_column else None
    train, val, test = (_files(images, s, splits, of_files, groups) for s in (TRAIN, VAL, TEST))
    name = "imagenet" if are_wnids(classes) else "folder"
    return FileData(name, classes, train, val, test=test, label_sets=label_sets)


def _kept_rows(
    rows: Rows,
    is_labelled: NDArray[np.bool_],
    is_ignored: NDArray[np.bool_],
    multi_label: bool,
    notes: list[str],
) -> NDArray[np.bool_]:
    is_empty = ~is_labelled & ~is_ignored
    if not multi_label:
        if rows.parts[0].labels.are_flags and 2 * is_empty.sum() > len(rows):
            first = int(is_empty.argmax())
            raise UserError(
                f"Most rows have no 1, such as {quoted(rows.name(first))} in {rows.cite(first)}.\n"
                f"{ASK_FOR_MULTI_LABEL} For two classes, name one column with --label-column."
            )
        notes += remarks.some_rows(rows, is_empty, "have no label and are left out")
        return is_labelled
    is_test = rows.splits == TEST
    if not is_labelled[is_test].any():  # Its labels are withheld, and not absent.
        notes += remarks.some_rows(rows, is_test, "are for a test without labels and are left out")
        is_empty &= ~is_test
    notes += remarks.some_rows(rows, is_empty, "have no label and count as showing no class")
    return is_labelled | is_empty


def _files(
    images: Images,
    split: int,
    splits: NDArray[np.int8],
    labels: NDArray[np.int32],
    groups: NDArray[np.int32] | None,
) -> FileList:
    """A split lies in one pool: its own, or else the first."""
    number = next((at for at, pool in enumerate(images.pools) if pool.split == split), 0)
    own = slice(*images.starts[number : number + 2])
    files = replace(images.pools[number].files, labels=labels[own])
    if groups is not None:
        files = replace(files, groups=groups[own])
    return files.select(splits[own] == split)


def _check_trainable(data: FileData, table: Table) -> None:
    if not len(data.train):
        raise UserError(
            f"{table} has no image for training.\n"
            "Add the training rows, or use all rows of one table, with --labels and "
            "--split-column none."
        )
    if len(data.classes) < 2 and data.label_sets is None:
        raise UserError(
            f"{table} has only the class {quoted(data.classes[0])}.\n"
            "Name the right column with --label-column, and have two classes or more."
        )

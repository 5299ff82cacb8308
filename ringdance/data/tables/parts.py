"""Each chosen table with its columns and its rows' files."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ringdance.data.tables import columns, words
from ringdance.data.tables.cells import matches, quoted, texts_of, to_numpy
from ringdance.data.tables.choosing import Choice, Chooser, held_out_labels
from ringdance.data.tables.flags import is_flag_column, neither, ones
from ringdance.data.tables.images import Images
from ringdance.data.tables.label_columns import LabelColumns, label_columns
from ringdance.data.tables.matching import NO_FILE, match_files
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.rows import Part
from ringdance.data.tables.split_cells import read_splits
from ringdance.data.tables.split_codes import NONE
from ringdance.data.tables.table import SAVE_AS_UTF8, Column, Table, listed
from ringdance.utils import UserError, printable, some_of

_EXAMPLES = 5


def read_parts(
    choices: list[Choice], chooser: Chooser, images: Images, options: TableOptions, notes: list[str]
) -> list[Part]:
    """Decide the columns of each table, and find its rows' files. The first table leads."""
    parts: list[Part] = []
    for choice in choices:
        table, is_first = choice.table, not parts
        group = table.find(options.group_column) if options.group_column else None
        if options.group_column and is_first:
            group = columns.typed_column(table, options.group_column, "--group-column")
        split = columns.split_column(table, choice.image, options, is_required=is_first)
        taken = [choice.image, group, split]
        if is_first:
            labels = label_columns(table, taken, options)
        else:
            found = held_out_labels(choice, taken, choices[0], parts[0].labels, options)
            if found is None:
                chooser.pass_over(table, f"no labels under {listed(parts[0].labels.columns)}")
                continue
            labels = found
        if choice.image in labels.columns:
            raise UserError(
                f"In {table}, the column {choice.image} names the images, so it cannot hold their "
                "labels.\nName another with --label-column. Columns are numbered from 1."
            )
        if options.multi_label:
            labels = _with_cells_beyond(table, labels)
        splits = np.full(len(table), choice.split, np.int8)
        if split:
            splits = read_splits(split, choice.split if len(choices) > 1 else NONE)
        is_local = len(choices) > 1 or choice.split != NONE
        files = match_files(table, choice.image, images, splits, is_local)
        positions = np.flatnonzero(files != NO_FILE)
        parts.append(
            Part(
                table,
                choice.image,
                labels,
                group,
                split,
                positions,
                files[positions],
                splits[positions],
            )
        )
    if len(parts) == 1 and not parts[0].split:  # A lone val.csv is all the data that there is.
        parts[0].splits[:] = NONE
    _note_columns(parts, options, notes)
    for part in parts:
        _check_widths(part)
        _check_one_header(part)
        _check_no_denials(part)
        _note_rows_without_file(part, notes)
    return parts


def _with_cells_beyond(table: Table, labels: LabelColumns) -> LabelColumns:
    """Labels in the last column may be joined by commas, with no quotes around them."""
    if labels.are_flags or labels.columns[-1].number != table.header_width:
        return labels
    return LabelColumns([*labels.columns, *table.columns[table.header_width :]])


def _check_widths(part: Part) -> None:
    """A separator within a cell would shift the columns, and mislabel the row."""
    table = part.table
    for column in table.columns[table.header_width :] if table.header_width else ():
        is_filled = column.is_filled[part.positions]
        if is_filled.any() and column not in (*part.labels.columns, part.group, part.split):
            position = part.positions[is_filled.argmax()]
            raise UserError(
                f"There are more cells in {table.cite(position)} than in the header: "
                f"{quoted(column[position])} has no column.\n"
                "Put double quotes around a cell that holds the separator. If an image may have "
                "several labels, add --multi-label."
            )


def _check_one_header(part: Part) -> None:
    """A header that is repeated exactly was skipped. Below any other, the columns may differ."""
    if not part.image.header:
        return
    is_header = to_numpy(pc.equal(part.image.cells, part.image.header))
    is_header[part.positions] = False
    if is_header.any():
        raise UserError(
            "There is a second header, which differs from the first, in "
            f"{part.table.cite(int(is_header.argmax()))}.\n"
            "Give all rows the same columns in the same order, and remove that header."
        )


def _check_no_denials(part: Part) -> None:
    """Open Images also has a row for each class that an image was found not to show."""
    for column in _unused(part):
        if words.letters(column.header) != "confidence" or not is_flag_column(column):
            continue
        is_zero = ~ones(column) & ~neither(column) & column.is_filled
        denials = part.positions[is_zero[part.positions]]
        if len(denials):
            raise UserError(
                f"In {part.table.cite(denials[0])}, the column {column} has 0, so the image may "
                "not show that row's class.\n"
                "Remove the rows with 0 there. If their labels are right, remove the column."
            )


def _note_columns(parts: list[Part], options: TableOptions, notes: list[str]) -> None:
    tables_by_text: dict[str, list[str]] = {}
    for part in parts:
        kind = "0 or 1 for each class" if part.labels.are_flags else "labels"
        text = f"images in column {part.image}, {kind} in {listed(part.labels.columns)}"
        if part.group:
            text += f", groups in {part.group}"
        if part.split:
            text += f", splits in {part.split}"
        if _unused(part):
            text += f"; not used: {listed(_unused(part))}"
        tables_by_text.setdefault(text, []).append(str(part.table))
    notes += [f"labels from {some_of(names)}: {text}" for text, names in tables_by_text.items()]
    first = parts[0]
    if options.group_column or first.split:
        return
    for column in _unused(first):
        if words.names_subjects(column.header) and 1 < len(column.coded.values) < len(first.table):
            notes.append(
                f"the column {column} seems to name subjects, {len(column.coded.values):,} in all. "
                "To keep each one's images in one split, add --group-column "
                f"{column if ' ' in column.header else printable(column.header)}"
            )
            return


def _unused(part: Part) -> list[Column]:
    used = (part.image, part.group, part.split, *part.labels.columns)
    return [column for column in part.table.columns if column not in used and len(column.sample)]


def _note_rows_without_file(part: Part, notes: list[str]) -> None:
    table = part.table
    is_missing = np.ones(len(table), bool)
    is_missing[part.positions] = False
    missing = np.flatnonzero(is_missing)
    if not len(missing):
        return
    if not table.is_unicode:
        is_doubtful = matches(part.image.cells.filter(is_missing), r"[^[:ascii:]]")
        if is_doubtful.any():
            position = missing[is_doubtful.argmax()]
            raise UserError(
                f"{table} is not UTF-8. Read as Western European text, its row "
                f"{table.row_numbers[position]} has {quoted(part.image[position])}, and there is "
                f"no such file.\n{SAVE_AS_UTF8}"
            )
    named = [
        f"{quoted(part.image[at])} (row {table.row_numbers[at]})" for at in missing[:_EXAMPLES]
    ]
    notes.append(
        f"{table} has {len(missing):,} row(s) without a file, which are left out: "
        f"{examples(named, len(missing))}"
    )


def examples(first: list[str], count: int) -> str:
    """List the `first` of `count` things."""
    more = f" and {count - len(first):,} more" if count > len(first) else ""
    return ", ".join(first) + more


def part_of_class_folders(images: Images, number: int) -> Part:
    """Label the pool of --val-dir or --test-dir by its folders, since no table has a row for it."""
    pool = images.pools[number]
    files = np.arange(images.starts[number], images.starts[number + 1])
    files = files[images.is_used[images.folder_of[files]]]
    folders, folder_of = np.unique(images.folder_of[files], return_inverse=True)
    paths = [images.inner_paths[folder] for folder in folders]
    if not images.sorted_by_class[folders].any():
        raise UserError(
            f"{printable(str(pool.place))} has {len(files):,} images, and no table has a row for "
            "any of them.\nAdd their rows, or sort them into one folder for each class."
        )
    # Wrappers are what all paths begin with, but a lone folder is a class.
    depth = 0
    while all(len(path) > depth + 1 and path[depth] == paths[0][depth] for path in paths):
        depth += 1
    classes = texts_of([path[depth] for path in paths]).take(folder_of)
    name = Column(1, "file", pa.chunked_array([images.names.take(files)]))
    label = Column(2, "folder", pa.chunked_array([classes]))
    positions = np.arange(len(files))
    table = Table(pool.place, [name, label], positions + 1)
    splits = np.full(len(files), pool.split, np.int8)
    return Part(table, name, LabelColumns([label]), None, None, positions, files, splits)

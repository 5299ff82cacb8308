"""From the cells of the label columns to the classes of each row."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.label_sets import LabelSets
from ringdance.data.tables import name_lists
from ringdance.data.tables.cells import (
    Coded,
    Texts,
    composed,
    contains,
    is_among,
    matches,
    quoted,
    replaced,
    texts_of,
    tidied,
    to_numpy,
)
from ringdance.data.tables.flags import gaps, neither, ones
from ringdance.data.tables.label_columns import ASK_FOR_MULTI_LABEL
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.rows import Part, Rows, disagreeing
from ringdance.data.tables.table import SAVE_AS_UTF8, Column
from ringdance.utils import UserError, did_you_mean, some_of


class Labels(NamedTuple):
    """Row `rows[i]` has the class `names[i]`. A row may occur any number of times."""

    rows: NDArray[np.int64]
    names: Coded

    def take(self, keep: NDArray[np.bool_]) -> "Labels":
        return Labels(self.rows[keep], self.names.take(keep))


def read_labels(rows: Rows, options: TableOptions, notes: list[str]) -> Labels:
    """Return the labels of all rows. A separator is decided once, for all tables."""
    from_flags, cells = [], []
    for part, start in zip(rows.parts, rows.starts, strict=False):
        if part.labels.are_flags:
            from_flags += [_flagged(part, column, start) for column in part.labels.columns]
            _note_flags(part, notes)
            continue
        for column in part.labels.columns:
            cells.append(Labels(start + np.arange(len(part.files)), _cells(part, column)))
    if cells:
        from_flags.append(_named(_joined(cells), rows, options, notes))
    labels = _joined(from_flags)
    _check_encoding(labels, rows)
    return labels


def _joined(parts: list[Labels]) -> Labels:
    rows = np.concatenate([part.rows for part in parts])
    return Labels(rows, Coded.joined([part.names for part in parts]))


def _cells(part: Part, column: Column) -> Coded:
    cells = column.coded.take(part.positions)
    values = cells.values
    if matches(values, r"^(-?\d+,0+|)$").all():  # As a German spreadsheet writes 1.0.
        values = replaced(values, ",", ".")
    return cells.with_values(tidied(values))


def _flagged(part: Part, column: Column, start: int) -> Labels:
    is_wrong = neither(column)[part.positions]
    if is_wrong.any():
        position = part.positions[is_wrong.argmax()]
        raise UserError(
            f"In {part.table.cite(position)}, the column {column} has {quoted(column[position])} "
            "in place of 0 or 1.\n"
            "Correct the cell, or name the columns of labels with --label-column A,B,C."
        )
    rows = start + np.flatnonzero(ones(column)[part.positions])
    # Without a header, the classes are numbered from 0.
    name = column.header or str(part.labels.columns.index(column))
    names = Coded.repeating(name, len(rows))
    return Labels(rows, names.with_values(composed(names.values)))


def _note_flags(part: Part, notes: list[str]) -> None:
    unused = [str(c) for c in part.labels.columns if not ones(c)[part.positions].any()]
    if unused:
        notes.append(f"{part.table} has no image with a 1 under {some_of(unused)}")
    empty = {c: part.positions[gaps(c)[part.positions]] for c in part.labels.columns}
    first = next((column for column in empty if len(empty[column])), None)
    if first:
        notes.append(
            f"{sum(map(len, empty.values())):,} empty cell(s) count as 0, such as {first} in "
            f"{part.table.cite(empty[first][0])}"
        )


def _named(cells: Labels, rows: Rows, options: TableOptions, notes: list[str]) -> Labels:
    found = _names_in_cells(cells, rows, options, notes)
    if name_lists.are_vectors(found):
        _, cell = _example(cells, found.counts > 0)
        notes.append(f"a cell such as {cell} has 0 or 1 for each class, and those count from 0")
        found = name_lists.by_position(found)
    counts, names = found
    sets = LabelSets(np.concatenate([[0], np.cumsum(counts)]), names.codes)
    positions, codes = sets.pairs(cells.names.codes)
    return Labels(cells.rows[positions], Coded(codes, names.values))


def _names_in_cells(
    cells: Labels, rows: Rows, options: TableOptions, notes: list[str]
) -> name_lists.Names:
    """Return the names in each distinct cell."""
    values = cells.names.values
    typed = None
    if options.label_separator:
        typed = name_lists.typed_separator(options.label_separator)
    if typed != "" and name_lists.has_lists(values):
        return _listed(cells, rows)
    if typed is not None:
        if typed and not contains(values, typed).any():
            notes.append(f"no cell has the {quoted(typed)} of --label-separator")
        return name_lists.split_at(values, typed)
    if options.multi_label:
        return name_lists.split_at(values, _separator(cells, rows, notes))
    _check_single(cells, rows, notes)
    return name_lists.split_at(values, "")


def _listed(cells: Labels, rows: Rows) -> name_lists.Names:
    try:
        return name_lists.parse_lists(cells.names.values)
    except name_lists.NoNames as error:
        row, cell = _example(cells, is_among(cells.names.values, error.args))
        raise UserError(
            f"In {rows.cite(row)}, {cell} is neither a class nor a list of classes.\n"
            "Name another column with --label-column, or export the images' classes alone."
        ) from None


def _example(cells: Labels, is_wanted: NDArray[np.bool_]) -> tuple[int, str]:
    """The first row with one of the wanted values, and that value."""
    position = int(is_wanted[cells.names.codes].argmax())
    return cells.rows[position], quoted(cells.names[position])


def _separator(cells: Labels, rows: Rows, notes: list[str]) -> str:
    values = cells.names.values
    marks = [mark for mark in name_lists.MARKS if contains(values, mark).any()]
    if len(marks) > 1:
        (row, cell), (other_row, other) = (_example(cells, contains(values, m)) for m in marks[:2])
        raise UserError(
            f"The labels may be separated by {quoted(marks[0])} or by {quoted(marks[1])}: there is "
            f"{' and '.join(dict.fromkeys([cell, other]))} in {rows.cite(row, other_row)}.\n"
            "Choose one with --label-separator."
        )
    # With a row or a column for each label, a comma or a space is more likely part of a name.
    is_filled = ~cells.names.is_among([""])
    has_one_cell = not disagreeing(rows.files[cells.rows[is_filled]], cells.names.codes[is_filled])
    for separator in marks or "+/ ":
        is_plain = has_one_cell and (bool(marks) or (separator == " " and _share_words(values)))
        if is_plain or name_lists.joins_labels(values, separator):
            _, cell = _example(cells, contains(values, separator))
            notes.append(
                f"the labels in a cell such as {cell} are separated by {quoted(separator)} "
                "(--label-separator)"
            )
            return separator
    if has_one_cell and contains(values, " ").any():
        _, cell = _example(cells, contains(values, " "))
        notes.append(f"{cell} is one label (--label-separator space would split it)")
    return ""


def _share_words(values: Texts) -> bool:
    names = name_lists.split_at(values, " ").names
    return len(names.values) < len(names)


def _check_single(cells: Labels, rows: Rows, notes: list[str]) -> None:
    values = cells.names.values
    for separator in f"{name_lists.MARKS} ":
        if name_lists.joins_labels(values, separator):
            row, cell = _example(cells, contains(values, separator))
            raise UserError(
                f"In {rows.cite(row)}, {cell} seems to be several labels.\n"
                f"{ASK_FOR_MULTI_LABEL} If that is one class's name, add --label-separator none."
            )
    has_mark = matches(values, f"[{name_lists.MARKS}]")
    is_plural = rows.parts[0].labels.columns[0].header.lower() in ("labels", "tags", "classes")
    if is_plural and _share_words(values):
        has_mark |= contains(values, " ")
    if has_mark.any():
        _, cell = _example(cells, has_mark)
        notes.append(f"{cell} is one class (--multi-label would split it)")


def _check_encoding(labels: Labels, rows: Rows) -> None:
    """Code pages cannot be told apart, so a class's name must not depend on the guess."""
    is_unicode = np.array([part.table.is_unicode for part in rows.parts])
    if is_unicode.all():
        return
    is_ascii = to_numpy(pc.string_is_ascii(labels.names.values))[labels.names.codes]
    is_sure = is_ascii | np.repeat(is_unicode, np.diff(rows.starts))[labels.rows]
    if not is_sure.all():
        first = int(is_sure.argmin())
        raise UserError(
            f"The label in {rows.cite(labels.rows[first])} cannot be read for certain, since that "
            "file is not UTF-8 and does not name its encoding. As Western European text, the label "
            f"is {quoted(labels.names[first])}.\n{SAVE_AS_UTF8}"
        )


def without_ignored(
    labels: Labels, row_count: int, ignored: tuple[str, ...], notes: list[str]
) -> tuple[Labels, NDArray[np.bool_]]:
    """Drop the `ignored` labels, in any letter case. Also returns which rows had only those."""
    is_dropped = np.zeros(row_count, bool)
    if not ignored:
        return labels, is_dropped
    values = pc.utf8_lower(labels.names.values)
    wanted = pc.utf8_lower(tidied(texts_of(ignored)))
    is_ignored = to_numpy(pc.is_in(values, wanted))
    counts = np.bincount(labels.names.codes, minlength=len(values))
    pairs = zip(labels.names.values.filter(is_ignored).to_pylist(), counts[is_ignored], strict=True)
    found = [f"{count:,} {quoted(name)}" for name, count in sorted(pairs)]
    if found:
        notes.append(f"--ignore-labels leaves out these labels: {some_of(found)}")
    for name, occurs in zip(ignored, to_numpy(pc.is_in(wanted, values)), strict=True):
        if not occurs:
            suggestion = did_you_mean(name, labels.names.values[:10_000].to_pylist())
            notes.append(f"no row has the label {quoted(name)} of --ignore-labels.{suggestion}")
    kept = labels.take(~is_ignored[labels.names.codes])
    is_dropped[labels.rows] = True
    is_dropped[kept.rows] = False
    return kept, is_dropped

"""Which columns of a table hold the labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ringdance.data.tables import words
from ringdance.data.tables.cells import matches, quoted
from ringdance.data.tables.columns import has_extensions, typed_column
from ringdance.data.tables.flags import is_flag_column, ones
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.split_cells import is_split_column
from ringdance.data.tables.table import Column, Table, listed
from ringdance.utils import UserError

ASK_FOR_MULTI_LABEL = "If an image may have several labels, add --multi-label."
_ROBOFLOW_TABLE = "_classes.csv"
_MOST_EXAMPLES = 8
# In a smaller table, each row may well have a class of its own.
_FEWEST_ROWS_TO_REPEAT = 20


class LabelColumns(NamedTuple):
    """The cells name classes, unless they `are_flags`: then each column is a class, with 0 or 1."""

    columns: list[Column]
    are_flags: bool = False


def possible_labels(table: Table, taken: Sequence[Column | None]) -> list[Column]:
    """List the columns that may hold labels, of those that are not `taken`."""
    others = [column for column in table.columns if column not in taken and len(column.sample)]
    if table.place.name == _ROBOFLOW_TABLE:
        return others
    named = [column for column in table.columns if words.label_rank(column.header) == 3]
    if named and not any(len(column.sample) for column in named):
        return []  # The labels are still to be filled in, so no other column is meant.
    return [column for column in others if not _has_other_use(column, table, others)]


def _has_other_use(column: Column, table: Table, others: list[Column]) -> bool:
    if has_extensions(column) or is_split_column(column):
        return True
    if not column.header:
        # It lies beyond the header, or is the index that pandas writes.
        return table.header_width > 0 or _counts_rows(column, others)
    if words.file_rank(column.header) == 2 or words.may_name_class(column.header):
        return not is_flag_column(column)
    return words.is_bookkeeping(column.header)


def _counts_rows(column: Column, others: list[Column]) -> bool:
    if column.number > 1 or len(others) < 2 or not matches(column.sample, r"^\d+$").all():
        return False
    return len(pc.unique(column.sample)) == len(column.sample) > 2


def label_columns(
    table: Table, taken: Sequence[Column | None], options: TableOptions
) -> LabelColumns:
    """Decide which columns hold the labels. Asks the user where two could be meant."""
    if options.label_column:
        return _typed_labels(table, options.label_column, options.multi_label)
    candidates = possible_labels(table, taken)
    if not candidates:
        raise _no_labels(table)
    flags = list(filter(is_flag_column, candidates))
    if table.place.name == _ROBOFLOW_TABLE and flags == candidates:
        return LabelColumns(flags, are_flags=True)
    rank = max(words.label_rank(column.header) for column in candidates)
    best = [column for column in candidates if words.label_rank(column.header) == rank]
    class_columns = _class_columns(flags, best, options.multi_label)
    if class_columns:
        return LabelColumns(class_columns, are_flags=True)
    if len(best) == 1:
        if not rank:
            _check_holds_classes(table, best[0], options.multi_label)
        return LabelColumns(best)
    if rank and all(say_the_same(best[0], other) for other in best[1:]):
        return LabelColumns([min(best, key=holds_numbers)])
    if options.multi_label and _are_numbered(best) and not any(map(_holds_fractions, best)):
        return LabelColumns(best)
    remedy = f"Choose one with --label-column. {ASK_FOR_MULTI_LABEL}"
    if options.multi_label:
        remedy = "Choose with --label-column. A column for one class must hold 0 or 1."
    examples = ", ".join(map(_with_example, best[:_MOST_EXAMPLES]))
    raise UserError(f"In {table}, the labels may be those of the columns {examples}.\n{remedy}")


def _class_columns(flags: list[Column], best: list[Column], multi_label: bool) -> list[Column]:
    """Return those of `flags` that are a class each, which may be none.

    `best` are the columns whose headers say most plainly that they hold the labels.
    """
    if len(flags) < 2:
        return []
    if words.label_rank(best[0].header):
        if not set(best) <= set(flags):
            return []
        if len(best) > 1 and words.share_a_word([column.header for column in best]):
            return best
        if len(flags) == 2 and flags != best and not multi_label:
            return []  # It is a label of 0 or 1, beside a remark such as "blurry".
    # Otherwise such a header is one class among the others, as "price tag" may be.
    if multi_label or flags == best or _one_in_each(flags):
        return flags
    return []


def _check_holds_classes(table: Table, column: Column, multi_label: bool) -> None:
    """The only column that is left may as well hold measurements or captions."""
    if multi_label and column.header and is_flag_column(column):
        raise UserError(
            f"{table} has a single column of 0 and 1, {column}, so each image has one of two "
            "classes.\nLeave out --multi-label."
        )
    may_repeat = len(table) >= _FEWEST_ROWS_TO_REPEAT and not multi_label
    if _holds_fractions(column):
        doubt = "seems to hold measurements"
    elif column.header and may_repeat and len(column.coded.values) == len(table):
        doubt = "is different in every row"
    else:
        return
    raise UserError(
        f"{table} has no column of labels: the column {_with_example(column)} {doubt}.\n"
        f"If its cells are classes, add --label-column {column.number}."
    )


def _typed_labels(table: Table, typed: str, multi_label: bool) -> LabelColumns:
    names = [name.strip() for name in typed.split(",")]
    if table.find(typed):  # A header may hold a comma.
        names = [typed]
    columns = list(dict.fromkeys(typed_column(table, name, "--label-column") for name in names))
    if len(columns) == 1:
        is_class = multi_label and words.label_rank(columns[0].header) < 3
        return LabelColumns(columns, is_class and is_flag_column(columns[0]))
    if _are_numbered(columns):
        return LabelColumns(columns, all(map(is_flag_column, columns)))
    # One such column decides for all, so that a cell such as 0.5 is an error and not a class.
    return LabelColumns(columns, any(is_flag_column(c) or _holds_fractions(c) for c in columns))


def _no_labels(table: Table) -> UserError:
    if len(table.columns) == 1:
        return UserError(
            f"{table} has no column of labels, but only the files' names.\n"
            "Add one. If the images are in class folders, name the folder that holds those as DATA."
        )
    cause = f"Its columns are {listed(table.columns)}"
    empty = [column for column in table.columns if column.header and not len(column.sample)]
    if empty:
        cause += f", but {listed(empty)} is empty"
    return UserError(
        f"{table} has no column of labels. {cause}.\nAdd one, or name it with --label-column."
    )


def _with_example(column: Column) -> str:
    return f"{column} (such as {quoted(column.sample[0].as_py())})"


def _one_in_each(flags: list[Column]) -> bool:
    return bool((np.sum([ones(column) for column in flags], axis=0) == 1).all())


def _are_numbered(columns: list[Column]) -> bool:
    """Whether they are label1, label2 and so on, or all have no header."""
    return len({words.letters(column.header).rstrip("0123456789") for column in columns}) == 1


def say_the_same(one: Column, other: Column) -> bool:
    """Whether two columns part the rows in the same way, as a class's name and its number do."""
    count = len(one.coded.values)
    if count != len(other.coded.values):
        return False
    partners = np.zeros(count, np.int32)
    partners[one.coded.codes] = other.coded.codes
    return bool((partners[one.coded.codes] == other.coded.codes).all())


def holds_numbers(column: Column) -> bool:
    return bool(matches(column.sample, r"^-?[\d.]+$").all())


def _holds_fractions(column: Column) -> bool:
    """Whether it holds only numbers, and not only whole ones."""
    is_fraction = matches(column.sample, r"\.\d*[1-9]")
    return holds_numbers(column) and bool(is_fraction.any())

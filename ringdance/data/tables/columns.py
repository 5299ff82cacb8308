"""Which column of a table names the files, and which give the labels, groups and splits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ringdance.data.tables import file_keys, words
from ringdance.data.tables.cells import are_image_names, matches, quoted
from ringdance.data.tables.flags import is_flag_column, ones
from ringdance.data.tables.images import Images
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.split_cells import is_split_column
from ringdance.data.tables.table import Column, Table, listed
from ringdance.utils import UserError, did_you_mean

_ROBOFLOW_TABLE = "_classes.csv"


class LabelColumns(NamedTuple):
    """The cells name classes, unless they `are_flags`: then each column is a class, with 0 or 1."""

    columns: list[Column]
    are_flags: bool = False


def typed_column(table: Table, typed: str, flag: str) -> Column:
    """Return the column that a flag names."""
    column = table.find(typed)
    if column is None:
        headers = [each.header for each in table.columns]
        suggestion = did_you_mean(typed, headers)
        remedy = f"Name one of {listed(table.columns)}, or give its number."
        if not any(headers):
            remedy = f"It has no header, so give a number from 1 to {len(headers)}."
        raise UserError(f"{table} has no column {quoted(typed)} ({flag}).{suggestion}\n{remedy}")
    return column


def image_column(table: Table, images: Images, typed: str | None = None) -> Column | None:
    """Return the column whose cells name the files, or None if none does."""
    if typed:
        return typed_column(table, typed, "--image-column")
    filled = [column for column in table.columns if len(column.sample)]
    candidates = [column for column in filled if _has_extensions(column)]
    if len(candidates) == 1 and words.file_rank(candidates[0].header) == 2:
        return candidates[0]  # This spares a pass over all files.
    counts = {column: images.naming(column.sample) for column in candidates}
    if not any(counts.values()):
        # A column of labels or of 0 and 1 may happen to name 0.jpg and 1.jpg.
        candidates = [column for column in filled if not _is_repetitive(column)] or filled
        counts = {column: images.naming(column.sample) for column in candidates}
    most = max(counts.values(), default=0)
    if not most:
        return None
    named = [column for column in counts if counts[column] and words.file_rank(column.header) == 2]
    candidates = named or [column for column in counts if 2 * counts[column] > most]
    rank = max(map(rank_for_files, candidates))
    candidates = [column for column in candidates if rank_for_files(column) == rank]
    if len({_files_in_sample(column) for column in candidates}) > 1:
        raise UserError(
            f"In {table}, the images may be those of the columns {listed(candidates)}.\n"
            "Choose one with --image-column."
        )
    return max(candidates, key=lambda column: len(column.sample[0].as_py()))


def _has_extensions(column: Column) -> bool:
    return are_image_names(file_keys.split_paths(column.sample).names).mean() > 0.5


def _is_repetitive(column: Column) -> bool:
    return len(column.sample) > 4 and len(pc.unique(column.sample)) <= 2


def rank_for_files(column: Column) -> int:
    """The higher it is, the more its header says that the column names files."""
    rank = words.file_rank(column.header)
    if not rank and (words.is_bookkeeping(column.header) or words.label_rank(column.header)):
        return -2
    return rank if column.header else -1


def _files_in_sample(column: Column) -> tuple[object, ...]:
    """Equal for two columns that spell the same files differently, but not for two folders."""
    paths = file_keys.split_paths(column.sample)
    return tuple(file_keys.bare(paths.names).to_pylist())


def split_column(table: Table, options: TableOptions, is_required: bool) -> Column | None:
    """Return the column that --split-column names, or else one that is plainly of splits."""
    typed = options.split_column
    if typed and typed.lower() == "none" and table.find(typed) is None:
        return None
    if typed:
        return typed_column(table, typed, "--split-column") if is_required else table.find(typed)
    taken = list(map(table.find, options.typed_columns))
    candidates = [c for c in table.columns if c not in taken and is_split_column(c)]
    if len(candidates) > 1:
        raise UserError(
            f"In {table}, the splits may be those of the columns {listed(candidates)}.\n"
            "Choose one with --split-column, or none with --split-column none."
        )
    return candidates[0] if candidates else None


def possible_labels(table: Table, taken: Sequence[Column | None]) -> list[Column]:
    """List the columns that may hold labels, of those that are not `taken`."""
    others = [column for column in table.columns if column not in taken and len(column.sample)]
    if table.place.name == _ROBOFLOW_TABLE:
        return others
    named = [column for column in table.columns if words.label_rank(column.header) == 3]
    if named and not any(len(column.sample) for column in named):
        return []  # The labels are still to be filled in, so no other column is meant.
    possible = []
    for column in others:
        is_beyond_header = 0 < table.header_width < column.number
        is_file = words.file_rank(column.header) == 2 and not is_flag_column(column)
        is_index = not column.header and (table.header_width or _counts_rows(column, others))
        is_other = words.is_bookkeeping(column.header) or is_split_column(column)
        if not (is_beyond_header or is_file or is_index or is_other or _has_extensions(column)):
            possible.append(column)
    return possible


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
        empty = [column for column in table.columns if column.header and not len(column.sample)]
        which = f", but {listed(empty)} is empty" if empty else ""
        raise UserError(
            f"{table} has no column of labels. Its columns are {listed(table.columns)}{which}.\n"
            "Add one, or name it with --label-column."
        )
    flags = list(filter(is_flag_column, candidates))
    if table.place.name == _ROBOFLOW_TABLE and flags == candidates:
        return LabelColumns(flags, are_flags=True)
    rank = max(words.label_rank(column.header) for column in candidates)
    best = [column for column in candidates if words.label_rank(column.header) == rank]
    if len(flags) > 1:
        if rank and len(best) > 1 and set(best) <= set(flags):
            return LabelColumns(best, are_flags=True)
        is_named_apart = rank and (not set(best) <= set(flags) or not options.multi_label)
        if not is_named_apart and (options.multi_label or flags == best or _one_in_each(flags)):
            return LabelColumns(flags, are_flags=True)
    if len(best) == 1:
        return LabelColumns(best)
    if rank and all(say_the_same(best[0], other) for other in best[1:]):
        return LabelColumns([min(best, key=holds_numbers)])
    if options.multi_label and _are_numbered(best):
        return LabelColumns(best)
    examples = [f"{column} (such as {quoted(column.sample[0].as_py())})" for column in best[:8]]
    raise UserError(
        f"In {table}, the labels may be those of the columns {', '.join(examples)}.\n"
        "Choose one with --label-column. If an image may have several labels, add --multi-label."
    )


def _typed_labels(table: Table, typed: str, multi_label: bool) -> LabelColumns:
    names = [typed] if table.find(typed) else [name.strip() for name in typed.split(",")]
    columns = list(dict.fromkeys(typed_column(table, name, "--label-column") for name in names))
    are_flags = (len(columns) > 1 or multi_label) and all(map(is_flag_column, columns))
    return LabelColumns(columns, are_flags)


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

"""Which column of a table names the files, which gives the splits, and which a flag names."""

import pyarrow.compute as pc

from ringdance.data.tables import file_keys, words
from ringdance.data.tables.cells import are_image_names, quoted
from ringdance.data.tables.images import Images
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.split_cells import is_split_column
from ringdance.data.tables.table import SAVE_AS_UTF8, Column, Table, listed
from ringdance.utils import UserError, did_you_mean


def typed_column(table: Table, typed: str, flag: str) -> Column:
    """Return the column that a flag names."""
    column = table.find(typed)
    if column is None:
        headers = [each.header for each in table.columns]
        suggestion = did_you_mean(typed, headers)
        remedy = f"Name one of {listed(table.columns)}, or give its number."
        if not any(headers):
            remedy = f"It has no header, so give a number from 1 to {len(headers)}."
        elif not table.is_unicode and not typed.isascii():
            remedy = SAVE_AS_UTF8
        raise UserError(f"{table} has no column {quoted(typed)} ({flag}).{suggestion}\n{remedy}")
    return column


def image_column(table: Table, images: Images, typed: str | None = None) -> Column | None:
    """Return the column whose cells name the files, or None if none does."""
    if typed:
        return typed_column(table, typed, "--image-column")
    filled = [column for column in table.columns if len(column.sample)]
    candidates = [column for column in filled if has_extensions(column)]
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


def has_extensions(column: Column) -> bool:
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


def split_column(
    table: Table, image: Column, options: TableOptions, is_required: bool
) -> Column | None:
    """Return the column that --split-column names, or else one that is plainly of splits."""
    typed = options.split_column
    if options.ignores_splits:
        return None
    if typed:
        return typed_column(table, typed, "--split-column") if is_required else table.find(typed)
    taken = [image, *map(table.find, options.typed_columns)]
    candidates = [c for c in table.columns if c not in taken and is_split_column(c)]
    # A column such as "folder" may tell the splits of an earlier use of the images.
    candidates = [c for c in candidates if words.is_known(c.header)] or candidates
    if len(candidates) > 1:
        raise UserError(
            f"In {table}, the splits may be those of the columns {listed(candidates)}.\n"
            "Choose one with --split-column, or none with --split-column none."
        )
    return candidates[0] if candidates else None

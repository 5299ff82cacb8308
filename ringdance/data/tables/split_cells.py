"""A table's column of splits."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.tables.cells import quoted
from ringdance.data.tables.flags import is_flag_column, neither, ones
from ringdance.data.tables.split_codes import NONE, TRAIN, UNLABELLED, VAL, split_of
from ringdance.data.tables.table import Column, Table
from ringdance.data.tables.words import letters
from ringdance.utils import UserError

# Under these headers, or under none, every cell must name a split.
_MAYBE_SPLITS = ("partition", "phase", "usage", "dataset", "datasplit", "")
_MOST_SPELLINGS = 1000


def is_split_column(column: Column) -> bool:
    """Whether a column gives the splits even though no flag names it."""
    header = letters(column.header)
    if not len(column.sample):
        return False
    if header in ("isvalid", "isval"):  # If most are true, it rather says that a file is sound.
        return is_flag_column(column) and 2 * ones(column).sum() <= len(column.cells)
    if header not in ("set", "subset", *_MAYBE_SPLITS):
        return header == "split"
    splits = {split_of(value) for value in pc.unique(column.sample).to_pylist()}
    if header in _MAYBE_SPLITS:
        return NONE not in splits and splits > {TRAIN}
    return splits != {NONE}


def read_splits(column: Column) -> NDArray[np.int8]:
    """Return each row's split, which is `NONE` where the cell names none."""
    named = split_of(column.header)
    if named not in (NONE, UNLABELLED) and is_flag_column(column):
        splits = np.where(ones(column), named, VAL if named == TRAIN else TRAIN).astype(np.int8)
        splits[neither(column)] = NONE
        return splits
    of_values = np.zeros(len(column.coded.values), np.int8)
    spellings = column.coded.values[:_MOST_SPELLINGS].to_pylist()
    of_values[: len(spellings)] = list(map(split_of, spellings))
    of_values[of_values == UNLABELLED] = NONE
    return of_values[column.coded.codes]


def unknown_split(table: Table, column: Column, row: int) -> UserError:
    return UserError(
        f"In {table.cite(row)}, the column {column} has {quoted(column[row])}, which is no split.\n"
        "Write train, val or test there, or name another column with --split-column. With "
        "--split-column none, the splits are drawn."
    )

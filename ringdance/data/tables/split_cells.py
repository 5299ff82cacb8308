"""A table's column of splits."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.tables.cells import quoted
from ringdance.data.tables.flags import is_flag_column, neither, ones
from ringdance.data.tables.split_codes import NONE, TRAIN, UNLABELLED, VAL, split_of
from ringdance.data.tables.table import Column, Table
from ringdance.data.tables.words import label_rank, letters
from ringdance.utils import UserError

_FLAG_HEADERS = ("istrain", "istraining", "isvalidation", "istest")
_FEW_SPELLINGS = 10
_MOST_SPELLINGS = 1000


def is_split_column(column: Column) -> bool:
    """Whether a column gives the splits even though no flag names it."""
    header = letters(column.header)
    if not len(column.sample):
        return False
    if header in ("isvalid", "isval"):  # If most are true, it rather says that a file is sound.
        return is_flag_column(column) and 2 * ones(column).sum() <= len(column.cells)
    if header in _FLAG_HEADERS:
        return is_flag_column(column)
    if header == "split":
        return True
    values = pc.unique(column.sample).to_pylist()
    if header in ("set", "subset"):
        return any(split_of(value) != NONE for value in values)
    # Under any other header, each cell must name a split. Many spellings are ids, as train_17 is.
    if label_rank(column.header) or len(values) > _FEW_SPELLINGS:
        return False
    splits = {split_of(value) for value in values}
    return NONE not in splits and splits > {TRAIN}


def read_splits(column: Column, of_table: int) -> NDArray[np.int8]:
    """Return each row's split, which is `NONE` where the cell names none.

    `of_table` is the split of the whole table, if there are tables for other splits.
    """
    named = split_of(column.header)
    if named not in (NONE, UNLABELLED) and is_flag_column(column):
        other = VAL if named == TRAIN else TRAIN
        if of_table not in (NONE, named):  # In val.csv, a false is_test does not mean training.
            other = of_table
        splits = np.where(ones(column), named, other).astype(np.int8)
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

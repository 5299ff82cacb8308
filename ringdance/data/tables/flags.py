"""Columns of 0 and 1, in the spellings that tables have for those."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.tables.cells import Texts, is_among, replaced, tidied
from ringdance.data.tables.table import Column

_ONES = ("1", "+1", "true", "yes", "x", "wahr", "vrai")
_ZEROS = ("0", "false", "no", "falsch", "faux")


def _spelled(cells: Texts) -> Texts:
    return pc.utf8_lower(replaced(tidied(cells), r"^([01]),0+$", r"\1"))


def is_flag_column(column: Column) -> bool:
    """Whether most cells are 0 or 1. A mistyped cell is then an error, and hides no class."""
    is_flag = is_among(_spelled(column.sample), (*_ONES, *_ZEROS, "-1", ""))
    return 4 * is_flag.sum() >= 3 * len(is_flag)


def ones(column: Column) -> NDArray[np.bool_]:
    return is_among(_spelled(column.coded.values), _ONES)[column.coded.codes]


def gaps(column: Column) -> NDArray[np.bool_]:
    """Return which cells are empty, if others have a 0. Otherwise empty is how 0 is written."""
    values = _spelled(column.coded.values)
    return (is_among(values, [""]) & is_among(values, _ZEROS).any())[column.coded.codes]


def neither(column: Column) -> NDArray[np.bool_]:
    """Return which cells are not 0, 1 or empty."""
    values = _spelled(column.coded.values)
    known = [*_ONES, *_ZEROS, ""]
    if not is_among(values, _ZEROS).any():  # CelebA writes -1 for 0, but CheXpert for "not sure".
        known.append("-1")
    return ~is_among(values, known)[column.coded.codes]

"""Cells that hold several names: as a list, or with a separator between them."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.tables.cells import (
    TEXT,
    Coded,
    Texts,
    contains,
    is_among,
    matches,
    tidied,
    to_numpy,
)

MARKS = "|;,"
_LIST = r"""(?s)^(\[.*\]|\{\s*["'].*\}|\(['"].*\))$"""
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_KEY = re.compile(r"""['"]\s*:""")
_NUMBERS = re.compile(r"[-\d.\s]+")
_TYPED = {"space": " ", "tab": "\t", "\\t": "\t", "none": ""}


class Names(NamedTuple):
    """Cell i has the next `counts[i]` of `names`, none of which is empty."""

    counts: NDArray[np.int64]
    names: Coded


def typed_separator(typed: str) -> str:
    return _TYPED.get(typed.lower(), typed)


def has_lists(cells: Texts) -> bool:
    """Whether some cells are lists as JSON or Python writes them."""
    return bool(matches(cells, _LIST).any())


class NoNames(Exception):
    """Its argument is a cell that holds more than names, such as the boxes of objects."""


def parse_lists(cells: Texts) -> Names:
    """Read lists, or raise `NoNames`.

    Label Studio writes a single choice plainly, so any other cell is one name.
    """
    pairs = zip(cells.to_pylist(), matches(cells, _LIST), strict=True)
    lists = [_items(cell) if is_list else [cell] for cell, is_list in pairs]
    return _names(pa.array(lists, pa.large_list(TEXT)))


def _items(cell: str) -> list[str]:
    try:
        return _leaves(json.loads(cell), cell)
    except (ValueError, RecursionError):
        pass
    # Python's lists have single quotes, and numpy's no commas.
    inner = cell[1:-1].removeprefix("'choices':")
    if _KEY.search(inner):
        raise NoNames(cell)
    in_quotes = [single or double for single, double in _QUOTED.findall(inner)]
    if in_quotes:
        return in_quotes
    if _NUMBERS.fullmatch(inner):
        return inner.split()
    return inner.split(",")


def _leaves(value: Any, cell: str) -> list[str]:
    if value is None:
        return []
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item, cell)]
    if not isinstance(value, dict):
        return [str(value).encode(errors="replace").decode()]
    # Label Studio's two ways to give several names.
    for key in ("choices", "taxonomy"):
        if key in value:
            return _leaves(value[key], cell)
    raise NoNames(cell)


def split_at(cells: Texts, separator: str) -> Names:
    """Split each cell. Without a separator, each is one name or none."""
    if separator:
        return _names(pc.split_pattern(cells, separator))
    return _names(pa.LargeListArray.from_arrays(np.arange(len(cells) + 1), cells))


def _names(lists: Any) -> Names:
    names = Coded.of(lists.flatten())
    names = names.with_values(tidied(names.values))
    is_name = ~names.is_among([""])
    cell_of = to_numpy(pc.list_parent_indices(lists))
    return Names(np.bincount(cell_of[is_name], minlength=len(lists)), names.take(is_name))


def joins_labels(cells: Texts, separator: str) -> bool:
    """Whether distinct `cells` plainly are sets of labels, and not names such as "golf ball"."""
    if not contains(cells, separator).any():
        return False
    counts, names = split_at(cells, separator)
    is_joined = counts > 1
    if not is_joined.any():
        return False
    stands_alone = np.zeros(len(names.values), bool)
    stands_alone[names.codes[np.repeat(counts == 1, counts)]] = True
    cell_of = np.repeat(np.arange(len(cells)), counts)

    def most_have(is_such: NDArray[np.bool_]) -> bool:
        has_one = np.bincount(cell_of[is_such[names.codes]], minlength=len(cells)) > 0
        return bool(2 * (is_joined & has_one).sum() >= is_joined.sum())

    if not most_have(~stands_alone):
        return True
    lengths_differ = len(np.unique(counts[counts > 0])) > 1
    if separator in MARKS:  # Names seldom hold these, so words that recur are evidence enough.
        return most_have(np.bincount(names.codes) > 1) and (lengths_differ or separator != ",")
    # There are few words, in many mixtures of different lengths.
    has_few_words = len(names.values) <= np.count_nonzero(counts)
    return bool(lengths_differ and is_joined.sum() > 1 and has_few_words)


def are_vectors(found: Names) -> bool:
    """Whether each cell has a 0 or a 1 for every class, as "0 1 0" has."""
    counts, names = found
    lengths = np.unique(counts[counts > 0])
    if len(lengths) != 1 or lengths[0] < 2 or not is_among(names.values, ["0", "1"]).all():
        return False
    # "0;1" may also name the classes 0 and 1. Then no cell has one twice, and some may be empty.
    may_be_names = lengths[0] == 2 and (names.codes[::2] != names.codes[1::2]).all()
    return not (may_be_names and (counts == 0).any())


def by_position(found: Names) -> Names:
    """Read vectors such as "0 1 0" as the numbers of their ones."""
    counts, names = found
    is_one = names.is_among(["1"])
    cell_of = np.repeat(np.arange(len(counts)), counts)
    positions = pa.array(np.flatnonzero(is_one) % counts.max()).cast(TEXT)
    return Names(np.bincount(cell_of[is_one], minlength=len(counts)), Coded.of(positions))

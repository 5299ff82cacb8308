"""Finding a table's header below any title rows, from the first rows alone."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ringdance.data.files.file_names import is_image_name
from ringdance.data.tables.table import Row
from ringdance.data.tables.words import file_rank, is_known, letters

_MOST_TITLE_ROWS = 50
_DIGIT = re.compile(r"\d")


class Header(NamedTuple):
    """The headers, which may be none, and the position of the first row of data."""

    cells: Row
    data_start: int
    is_plain_list: bool = False


class _Key(NamedTuple):
    """A column whose cells tell rows of data from the header: file names, or else numbers."""

    column: int
    has_extensions: bool

    def is_data(self, row: Row) -> bool:
        if len(row) <= self.column:
            return False
        if self.has_extensions:
            return has_extension(row[self.column])
        return _filled(row) > 1 and bool(_DIGIT.search(row[self.column]))


def has_extension(cell: str) -> bool:
    """Whether a cell ends as an image's name, whatever path or URL is before that."""
    return is_image_name("x" + cell.partition("?")[0][-8:]) or is_image_name("x" + cell[-8:])


def find_header(first_rows: list[Row], typed: Collection[str] = ()) -> Header:
    """Find the header among `first_rows`. `typed` are the headers that the user has named."""
    rows = [_trimmed(row) for row in first_rows]
    key = _key([row for row in rows if row])
    first_data = next((at for at, row in enumerate(rows) if key and key.is_data(row)), 0)
    # A title may have a date where the rows have their numbers.
    end = first_data if key and key.has_extensions else _MOST_TITLE_ROWS
    named = _by_words(rows[:end], key, typed)
    if named is None:
        above = [at for at in range(first_data) if _filled_twice(rows[at])]
        if not above:
            return Header([], first_data)
        named = max(reversed(above), key=lambda at: _filled(rows[at]))
        has_class_number = len(rows[named]) == 2 and rows[named][1].isdigit()
        if has_class_number or _recurs(rows[named], rows[named + 1 :]):
            return Header([], 0)
    # A spreadsheet gives the header an empty cell for each column that has none.
    empty = [""] * (len(first_rows[named]) - len(rows[named]))
    return Header([*_aligned(rows[named], rows[named + 1 :]), *empty], named + 1)


def _trimmed(row: Row) -> Row:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _key(rows: list[Row]) -> _Key | None:
    names = Counter(at for row in rows for at, cell in enumerate(row) if has_extension(cell))
    if names and 4 * max(names.values()) >= len(rows) - _MOST_TITLE_ROWS:
        return _Key(names.most_common(1)[0][0], has_extensions=True)
    lower_half = [row for row in rows if _filled(row) > 1]
    lower_half = lower_half[len(lower_half) // 2 :]
    digits = Counter(at for row in lower_half for at, cell in enumerate(row) if _DIGIT.search(cell))
    mostly = [column for column, count in digits.items() if 2 * count > len(lower_half)]
    return _Key(min(mostly), has_extensions=False) if mostly else None


def _by_words(rows: list[Row], key: _Key | None, typed: Collection[str]) -> int | None:
    """Find the row with the most of the headers that tables usually have."""
    wanted = {letters(header) for header in typed if not header.isdigit()}
    has_columns = any(map(_filled_twice, rows))
    scores = {}
    for at, row in enumerate(rows):
        cells = {cell for cell in row if cell and not cell.endswith(":")}  # "Name:" is a title.
        known = sum(is_known(cell) or letters(cell) in wanted for cell in cells)
        # One such word may be a row's label, as "photo" is.
        may_be_data = key.is_data(row) if key else _recurs(row, rows[at + 1 :])
        if known > may_be_data and (_filled_twice(row) or not has_columns):
            scores[at] = (known, _filled(row), at if key else -at)
    return max(scores, key=scores.__getitem__, default=None)


def _filled_twice(row: Row) -> bool:
    return _filled(row) > 1


def _recurs(row: Row, below: list[Row]) -> bool:
    """Whether its words stand in the same columns below, as labels do and headers do not."""
    words = {(at, cell) for at, cell in enumerate(row) if cell and not cell.isdigit()}
    return any(not words.isdisjoint(enumerate(other)) for other in below if other != row)


def _aligned(header: Row, below: list[Row]) -> Row:
    """R and CelebA write no header for the first column."""
    if header[0].startswith("#"):
        header = [header[0].lstrip("# "), *header[1:]]
    rows = [row for row in below if row]
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return header
    names_at = next((at for at, cell in enumerate(header) if file_rank(cell)), None)
    if names_at is None:
        is_shifted = has_extension(rows[0][0]) and rows[0][1].lstrip("-").isdigit()
    else:
        is_shifted = rows[0][0].isdigit() and has_extension(rows[0][names_at + 1])
    return ["", *header] if is_shifted else header

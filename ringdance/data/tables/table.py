"""A table in memory: columns of text under their headers."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.files.zips import Place
from ringdance.data.tables.cells import TEXT, Coded, Texts, quoted, to_numpy
from ringdance.data.tables.words import letters
from ringdance.disk import limits
from ringdance.utils import UserError, printable, some_of

Row = list[str]
CHUNK_ROWS = 8192
SAVE_AS_UTF8 = 'Save the table as UTF-8 (in Excel, as "CSV UTF-8").'
_SAMPLE_ROWS = 1000
_MOST_COLUMNS_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Column:
    """`number` counts from 1. `header` is empty if it has none. The cells are trimmed."""

    number: int
    header: str
    cells: Texts

    def __str__(self) -> str:
        return quoted(self.header) if self.header else str(self.number)

    def __getitem__(self, position: int) -> str:
        return self.cells[int(position)].as_py()

    @functools.cached_property
    def coded(self) -> Coded:
        return Coded.of(self.cells)

    @functools.cached_property
    def is_filled(self) -> NDArray[np.bool_]:
        return to_numpy(pc.not_equal(self.cells, ""))

    @functools.cached_property
    def sample(self) -> Texts:
        """Up to a thousand cells that are not empty, from the whole column."""
        filled = np.flatnonzero(self.is_filled)
        step = len(filled) // _SAMPLE_ROWS + 1
        chosen = np.zeros(len(self.cells), bool)
        chosen[filled[::step]] = True
        return self.cells.filter(chosen).cast(TEXT).combine_chunks()


@dataclass(frozen=True, eq=False)
class Table:
    """`row_numbers` are those that a spreadsheet shows, which counts titles and empty rows.

    `header_width` is the number of cells in the header, or 0 without one. A table that is not
    Unicode was read as cp1252, which may be wrong for all but its ASCII letters.
    """

    place: Place
    columns: list[Column]
    row_numbers: NDArray[np.int64]
    header_width: int = 0
    is_unicode: bool = True
    sheet: str = ""
    is_plain_list: bool = False

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __str__(self) -> str:
        return printable(f"{self.place} (sheet {self.sheet})" if self.sheet else str(self.place))

    def cite(self, position: int) -> str:
        """Name a row for a message."""
        return f"row {self.row_numbers[position]} of {self}"

    def find(self, typed: str) -> Column | None:
        """Return the column with this header, or else with this number."""
        for same in (str.strip, str.casefold, letters):
            found = [c for c in self.columns if same(typed) and same(c.header) == same(typed)]
            if len(found) > 1:
                raise UserError(
                    f"{self} has the header {quoted(typed)} in columns "
                    f"{some_of([str(column.number) for column in found])}.\n"
                    "Name one of them by its number."
                )
            if found:
                return found[0]
        return next((column for column in self.columns if str(column.number) == typed), None)


def listed(columns: Iterable[Column]) -> str:
    return some_of([str(column) for column in columns], _MOST_COLUMNS_SHOWN)


def unusable(place: Place, cause: str, remedy: str) -> UserError:
    return UserError(f"{printable(str(place))} cannot be read as a table: {cause}.\n{remedy}")


def columns_of(chunks: Iterable[list[Row]], place: Place) -> list[Texts]:
    """Turn rows of any length into columns of trimmed cells."""
    blocks, lengths = [], []
    for rows in chunks:
        blocks.append(_block(rows, place))
        lengths.append(len(rows))
    return stacked(blocks, lengths)


def stacked(blocks: list[dict[int, Texts]], lengths: list[int]) -> list[Texts]:
    """Put blocks of rows below one another. Each has its columns by number, but may lack some."""
    width = max((number + 1 for block in blocks for number in block), default=0)
    nothing = pa.repeat("", max(lengths, default=0))
    columns = []
    for number in range(width):
        parts = zip(blocks, lengths, strict=True)
        chunks = [block.get(number, nothing[:length]) for block, length in parts]
        columns.append(pa.chunked_array(chunks, pa.string()))
    return columns


def _block(rows: list[Row], place: Place) -> dict[int, Texts]:
    lists = pa.array(rows, pa.list_(pa.string()))
    offsets = to_numpy(lists.offsets)
    starts, lengths = offsets[:-1], np.diff(offsets)
    limits.TABLE_COLUMNS.check(lengths.max(), str(place))
    # A row that is too short gets the empty cell at the end.
    cells = pa.concat_arrays([pc.utf8_trim_whitespace(lists.values), pa.array([""])])
    block = {}
    for number in range(lengths.max()):
        block[number] = cells.take(np.where(lengths > number, starts + number, len(cells) - 1))
    return block

"""The rows that have a file, of all the tables that are used."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ringdance.data.tables.cells import Coded
from ringdance.data.tables.label_columns import LabelColumns
from ringdance.data.tables.table import Column, Table


@dataclass(frozen=True, eq=False)
class Part:
    """A table and its columns. Its rows at `positions` name the files `files`, in `splits`."""

    table: Table
    image: Column
    labels: LabelColumns
    group: Column | None
    split: Column | None
    positions: NDArray[np.int64]
    files: NDArray[np.int64]
    splits: NDArray[np.int8]


class Rows:
    """The rows of all parts are numbered one after another. Row i names the file `files[i]`."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.files) for part in parts)])
        self.files = np.concatenate([part.files for part in parts])
        self.splits = np.concatenate([part.splits for part in parts])

    def __len__(self) -> int:
        return len(self.files)

    def origin(self, row: int) -> tuple[Part, int]:
        """Return a row's part, and its position in that part's table."""
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        part = self.parts[number]
        return part, part.positions[row - self.starts[number]]

    def cite(self, row: int, other: int | None = None) -> str:
        """Name one row or two for a message."""
        part, position = self.origin(row)
        if other is None or other == row:
            return part.table.cite(position)
        if other < row:
            return self.cite(other, row)
        other_part, other_position = self.origin(other)
        if other_part is not part:
            return f"{part.table.cite(position)} and {other_part.table.cite(other_position)}"
        numbers = part.table.row_numbers
        return f"rows {numbers[position]} and {numbers[other_position]} of {part.table}"

    def name(self, row: int) -> str:
        """Return the cell that names a row's file."""
        part, position = self.origin(row)
        return part.image[position]

    def cells(self, column_of: Callable[[Part], Column | None]) -> Coded:
        """Return each row's cell in one column of its table. Without the column it is empty."""
        cells = []
        for part in self.parts:
            column = column_of(part)
            if column is None:
                cells.append(Coded.repeating("", len(part.files)))
            else:
                cells.append(column.coded.take(part.positions))
        return Coded.joined(cells)


def disagreeing(files: NDArray[np.int64], values: NDArray[np.integer]) -> tuple[int, int] | None:
    """Return the positions of two different values that one file has, if there are any."""
    last = np.zeros(files.max(initial=0) + 1, np.int64)
    last[files] = np.arange(len(files))
    differs = values != values[last[files]]
    if not differs.any():
        return None
    first = int(differs.argmax())
    return first, int(last[files[first]])

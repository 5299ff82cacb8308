"""Tables of text: CSV with any usual separator, and plain lists with spaces."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ringdance.data.files.zips import Place
from ringdance.data.tables.cells import Texts
from ringdance.data.tables.header import Header, find_header, has_extension
from ringdance.data.tables.table import CHUNK_ROWS, Row, columns_of, unusable
from ringdance.disk import limits

FIRST_ROWS = 300
_LARGE_BYTES = limits.MIB
_SEPARATORS = "\t;,|"
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


class _Words(NamedTuple):
    """The columns of a plain list, in which a path and the last column may hold spaces too."""

    path_column: int
    width: int

    def regrouped(self, words: Row) -> Row:
        start = self.path_column
        ends = (at for at in range(start, len(words)) if has_extension(words[at]))
        end = next(ends, start) + 1
        cells = [*words[:start], " ".join(words[start:end]), *words[end:]]
        if len(cells) <= self.width or start == self.width - 1:
            return cells
        return [*cells[: self.width - 1], " ".join(cells[self.width - 1 :])]


def read_text(content: bytes, place: Place, typed: Collection[str]) -> tuple[list[Texts], Header]:
    """Return the columns of UTF-8 text, with all its rows, and the header among those."""
    first_lines = list(itertools.islice(filter(str.strip, _lines(content)), FIRST_ROWS))
    try:
        separator = _separator(first_lines)
        try:
            return _read(content, separator, place, typed, by_line=False)
        except csv.Error:  # A stray quote would take in the rows below it.
            return _read(content, separator, place, typed, by_line=True)
    except csv.Error as error:
        raise unusable(place, "it is not a table of text", "Name a table of labels.") from error


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=None)


def _cells(line: str, separator: str) -> Row:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _separator(lines: list[str]) -> str:
    """csv.Sniffer wants equally many cells in each row, which a title or a ragged row defeats."""

    def score(separator: str) -> tuple[int, int, int]:
        rows = [row for row in (_cells(line, separator) for line in lines) if len(row) > 1]
        # Labels may be joined by another mark, but only the right one sets a file's name apart.
        names = sum(any(has_extension(cell.strip()) for cell in row) for row in rows)
        widths = Counter(map(len, rows))
        return names, len(rows), max(widths.values(), default=0)

    best = max(_SEPARATORS, key=score)
    names, rows, _ = score(best)
    spaced_names = score(" ")[0]
    if names or spaced_names:
        return " " if spaced_names > 2 * names else best
    return " " if score(" ")[1] > 2 * rows else best


def _read(
    content: bytes, separator: str, place: Place, typed: Collection[str], by_line: bool
) -> tuple[list[Texts], Header]:
    lines = _lines(content)
    if separator == " ":
        content = content.replace(b"\t", b" ")
        lines = map(str.strip, _lines(content))
    rows: Iterator[Row] = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    if by_line:
        rows = (_cells(line, separator) for line in lines)
    first_rows = list(itertools.islice(rows, FIRST_ROWS))
    rows = itertools.chain(first_rows, rows)
    header = find_header(first_rows, typed)
    width = max(map(len, first_rows[header.data_start :]), default=0)
    if separator == " ":
        header, words = _plain_list(header, first_rows)
        width = words.width
        rows = (words.regrouped(row) if len(row) > words.width else row for row in rows)
    if len(content) > _LARGE_BYTES and not by_line:
        columns = _read_regular(content, separator, header.data_start, width)
        if columns:
            return columns, header
    chunks = iter(lambda: list(itertools.islice(rows, CHUNK_ROWS)), [])
    return columns_of(chunks, place), header


def _read_regular(content: bytes, separator: str, skipped: int, width: int) -> list[Texts] | None:
    """Read with pyarrow, five times faster. None unless each row is one line of `width` cells."""
    has_padding = b"  " in content if separator == " " else b' "' in content
    if has_padding or not 0 < width <= limits.TABLE_COLUMNS.most:
        return None
    names = list(map(str, range(width)))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(column_names=names, skip_rows=skipped, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if skipped + len(table) != content.count(b"\n") + (not content.endswith(b"\n")):
        return None
    above = pa.repeat("", skipped)
    return [pa.chunked_array([above, *pc.utf8_trim_whitespace(c).chunks]) for c in table.columns]


def _plain_list(header: Header, first_rows: list[Row]) -> tuple[Header, _Words]:
    rows = [row for row in first_rows[header.data_start :] if row]
    cells = header.cells
    if cells[:1] == [""] and first_rows[header.data_start - 1][0] == "#":
        cells = cells[1:]
    if len(cells) > max(map(len, rows), default=0):  # It is a title, cut into its words.
        cells = []
    header = Header(cells, header.data_start, is_plain_list=True)
    named = [row for row in rows if any(map(has_extension, row))]
    start = min((list(map(has_extension, row)).index(True) for row in named), default=0)
    is_last = all(has_extension(row[-1]) for row in named)
    is_numbered = all(row[0].isdigit() for row in named)
    is_as_wide = any(len(row) == len(cells) for row in named)
    if not (is_last or is_numbered or is_as_wide):
        start = 0
    if cells:
        return header, _Words(start, len(cells))
    if named and is_last:
        return header, _Words(start, start + 1)
    # After the label come further columns if they are numbers, and otherwise more of its words.
    whole = _Words(start, max(map(len, rows), default=0) + 1)
    tails = [whole.regrouped(row)[start + 2 :] for row in named or rows]
    are_numbers = all(_NUMBER.fullmatch(cell) for tail in tails for cell in tail)
    if are_numbers and len({len(tail) for tail in tails}) == 1:
        return header, _Words(start, start + 2 + len(tails[0]))
    return header, _Words(start, start + 2)

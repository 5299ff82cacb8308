"""From a file of any supported format to its tables. The content decides the format."""

import io
import re
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ringdance.data.files.zips import Place, read_place
from ringdance.data.tables.cells import Texts, to_numpy
from ringdance.data.tables.header import Header, find_header
from ringdance.data.tables.json_tables import read_json
from ringdance.data.tables.table import CHUNK_ROWS, Column, Table, columns_of, unusable
from ringdance.data.tables.text_tables import FIRST_ROWS, read_text
from ringdance.disk import limits
from ringdance.disk.archives import check_unpacked_size
from ringdance.disk.reading import within_memory
from ringdance.utils import chunks, first_line, text_and_encoding

# What spreadsheets on Windows write. Latin-1 also takes the five bytes that cp1252 lacks.
_CODE_PAGES = ("cp1252", "latin_1")
_ZIP_START = b"PK\x03\x04"
_OLD_EXCEL_START = b"\xd0\xcf\x11\xe0"
_JSON_START = re.compile(rb'\s*(\{\s*["}]|\[\s*[{\]])')


def read_tables(place: Place, typed: Collection[str] = ()) -> list[Table]:
    """Read a file: one table, or one for each sheet of a workbook that is not empty.

    `typed` are headers that the user has named. Raises OSError if the file cannot be read.
    """
    content = read_place(place, limits.LABEL_TABLE)
    with within_memory(str(place)):
        if content.startswith((_ZIP_START, _OLD_EXCEL_START)):
            return _read_workbook(content, place, typed)
        text, encoding = text_and_encoding(content, _CODE_PAGES)
        content = text.encode()
        del text
        if b"\0" in content[: limits.MIB]:
            cause = "it is neither text nor a workbook, or is UTF-16 without a byte order mark"
            raise unusable(place, cause, "Save the table as CSV in UTF-8, or as xlsx.")
        if _JSON_START.match(content):
            columns, keys = read_json(content, place)
            header = Header(keys, 0)
        else:
            columns, header = read_text(content, place, typed)
        return [_table(place, columns, header, is_unicode=encoding not in _CODE_PAGES)]


def _table(
    place: Place, columns: list[Texts], header: Header, is_unicode: bool = True, sheet: str = ""
) -> Table:
    """Leave out titles, empty rows, and the header wherever files that were joined repeat it."""
    length = len(columns[0]) if columns else 0
    is_data = np.zeros(length, bool)
    is_header = np.full(length, bool(header.cells) and header.data_start > 0)
    headers = [*header.cells, *[""] * len(columns)]
    for cells, name in zip(columns, headers, strict=False):
        is_data |= to_numpy(pc.not_equal(cells, ""))
        if is_header.any():
            is_header &= to_numpy(pc.equal(cells, name))
    is_data &= ~is_header
    is_data[: header.data_start] = False
    kept = []
    for number in range(len(columns)):
        cells = columns[number].filter(is_data)
        columns[number] = None  # So that a large table is not held twice.
        kept.append(Column(number + 1, headers[number], cells))
    rows = np.flatnonzero(is_data) + 1
    return Table(place, kept, rows, len(header.cells), is_unicode, sheet, header.is_plain_list)


def _read_workbook(content: bytes, place: Place, typed: Collection[str]) -> list[Table]:
    sheets = _sheets(content, place)
    tables = []
    for name, values in sheets.items():
        rows = [list(map(_text, row)) for row in values]
        columns = columns_of(chunks(rows, CHUNK_ROWS), place)
        header = find_header(rows[:FIRST_ROWS], typed)
        tables.append(_table(place, columns, header, sheet=name if len(sheets) > 1 else ""))
    return tables or [_table(place, [], Header([], 0))]


def _sheets(content: bytes, place: Place) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    try:
        if content.startswith(_ZIP_START):
            members = zipfile.ZipFile(io.BytesIO(content)).infolist()
            check_unpacked_size(sum(each.file_size for each in members), len(content), str(place))
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {name: _values(book.get_sheet_by_name(name)) for name in names}
    except (limits.Refused, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic of calamine's Rust code is no `Exception`.
        cause = f"it is not a whole workbook without a password ({first_line(error)})"
        raise unusable(place, cause, "Save it again as xlsx or as CSV.") from error
    return {name: rows for name, rows in sheets.items() if rows}


def _values(sheet: Any) -> list[list[Any]]:
    """A cell that is merged over several rows, as a patient's may be, holds for each of them."""
    # With the empty area, rows and columns keep the numbers that the user sees.
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _text(value: Any) -> str:
    """A workbook holds every number as a float."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)

"""Tables in JSON: one record on each line, a list of records, or Label Studio's export."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ringdance.data.files.zips import Place
from ringdance.data.tables.cells import Texts, quoted
from ringdance.data.tables.table import CHUNK_ROWS, stacked, unusable
from ringdance.disk import limits

Record = dict[str, Any]

_NOT_JSON = (ValueError, RecursionError)


def read_json(content: bytes, place: Place) -> tuple[list[Texts], list[str]]:
    """Return the columns of UTF-8 text, with a row for each line or record, and their headers."""
    numbers: dict[str, int] = {}
    blocks, lengths = [], []
    for records in _chunks(content, place):
        block = {}
        for key in dict.fromkeys(itertools.chain.from_iterable(records)):
            number = numbers.setdefault(key, len(numbers))
            limits.TABLE_COLUMNS.check(len(numbers), str(place))
            block[number] = _texts([record.get(key) for record in records])
        blocks.append(block)
        lengths.append(len(records))
    return stacked(blocks, lengths), list(numbers)


def _chunks(content: bytes, place: Place) -> Iterator[list[Record]]:
    try:
        whole = json.loads(content)
    except _NOT_JSON:  # JSON lines end the attempt at their second record.
        yield from _lines(content, place)
        return
    records = _records(whole, place)
    for start in range(0, len(records), CHUNK_ROWS):
        yield records[start : start + CHUNK_ROWS]


def _lines(content: bytes, place: Place) -> Iterator[list[Record]]:
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=None)
    first_row = 1
    for chunk in iter(lambda: list(itertools.islice(lines, CHUNK_ROWS)), []):
        try:
            records = json.loads(f"[{','.join(chunk)}]")  # Much quicker than line by line.
        except _NOT_JSON:
            records = []
        if len(records) != len(chunk) or set(map(type, records)) != {dict}:
            records = [_line(line, row, place) for row, line in enumerate(chunk, first_row)]
        yield records
        first_row += len(chunk)


def _line(line: str, row: int, place: Place) -> Record:
    try:
        record = json.loads(line.strip() or "{}")
    except _NOT_JSON:
        record = None
    if not isinstance(record, dict):
        cause = f"line {row} is not a whole JSON record: {quoted(line.strip())}"
        raise unusable(place, cause, "Correct it, or export the table again.")
    return record


def _records(whole: Any, place: Place) -> list[Record]:
    if isinstance(whole, dict):
        if "annotations" in whole and "images" in whole:
            remedy = "Export the images' classes as CSV, with a row for each image."
            raise unusable(place, "it is in COCO's format, which is for objects", remedy)
        if any("." in key for key in whole):
            return [_mapped(name, value) for name, value in whole.items()]
        return [whole]
    if not isinstance(whole, list) or not all(isinstance(record, dict) for record in whole):
        raise unusable(place, "it is not a list of JSON records", "Name a table of labels.")
    try:
        return [row for record in whole for row in _annotations(record)]
    except (AttributeError, KeyError, TypeError) as error:
        cause = "its annotations are not as Label Studio writes them"
        raise unusable(place, cause, "Export the table as CSV.") from error


def _mapped(name: str, value: Any) -> Record:
    """The record for a file's name, which is mapped to its label or to several fields."""
    if isinstance(value, dict):
        return {"file": name} | value
    return {"file": name, "label": value}


def _annotations(task: Record) -> list[Record]:
    """A row for each annotation of a task of Label Studio. Any other record is one row."""
    if not (isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)):
        return [task]
    rows = []
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled"):
            continue
        results = [each for each in annotation["result"] if "choices" in each.get("value", ())]
        choices = {each.get("from_name", "choice"): each["value"]["choices"] for each in results}
        rows.append(task["data"] | choices)
    # A task that nobody has annotated does not say that its image shows no class. Its row is empty.
    return rows or [{}]


def _texts(values: list[Any]) -> Texts:
    """Return values as the cells that a CSV file would have for them."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds == {int}:
            return pa.array(values, pa.int64()).cast(pa.string()).fill_null("")
        if kinds != {str}:
            values = list(map(_text, values))
        return pc.utf8_trim_whitespace(pa.array(values, pa.string()).fill_null(""))
    except (OverflowError, UnicodeError):  # A vast number, or half of a surrogate pair.
        return pa.array([_text(value).encode(errors="replace").decode() for value in values])


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)

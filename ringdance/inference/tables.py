"""Predictions as lines of text: CSV, JSON lines, or a table for a terminal."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ringdance.utils import printable

if TYPE_CHECKING:
    from ringdance.inference.predicting import Prediction

FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "table"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
WIDEST_LABEL = 40


def columns(top_k: int) -> list[str]:
    """Return the names of the columns for `top_k` classes."""
    suffixes = ["", *(f"_{place}" for place in range(2, top_k + 1))]
    return ["path", *(f"{name}{suffix}" for suffix in suffixes for name in ("label", "confidence"))]


def lines(
    predictions: Iterable["Prediction"], form: str, top_k: int, classes: list[str]
) -> Iterator[str]:
    """Write the predictions in the format `form`, as lines without their ends."""
    names, width = columns(top_k), min(WIDEST_LABEL, max(map(len, ["label", *classes])))
    if form == "csv":
        yield csv_line(names)
    if form == "table":
        yield "".join(f"{'label':<{width}}  confidence  " for _ in range(top_k)) + "path"
    for path, labels, confidences, _ in predictions:
        pairs = [(label, round(share, 6)) for label, share in zip(labels, confidences, strict=True)]
        if form == "jsonl":
            cells = [path, *(cell for pair in pairs for cell in pair)]
            yield json.dumps(dict(zip(names, cells, strict=True)))
        elif form == "csv":
            texts = (cell for label, share in pairs for cell in (as_text(label), f"{share:.6f}"))
            yield csv_line([as_path(path), *texts])
        else:
            shown = (f"{printable(label):<{width}}  {share:>10.1%}  " for label, share in pairs)
            yield "".join(shown) + printable(path)


def is_formula(text: str) -> bool:
    """Tell whether a cell that begins with `text` may be a formula to a spreadsheet."""
    return bool(_FORMULA.match(text))


def as_text(label: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{label}" if is_formula(label) and not _NUMBER.fullmatch(label) else label


def as_path(path: str) -> str:
    """As `as_text`, but the result still names the file."""
    return f"./{path}" if is_formula(path) else path


def csv_line(cells: Iterable[str]) -> str:
    """Return one row of CSV, without its end."""
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n")

"""A multi-label model's predictions as lines of text: CSV, JSON lines, or a terminal's table."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ringdance.inference.tables import WIDEST_LABEL, as_path, csv_line, is_formula
from ringdance.utils import printable

if TYPE_CHECKING:
    from ringdance.inference.predicting import Prediction

# With more classes than these, a row has the probabilities of its own labels alone.
_MOST_CLASSES_IN_A_FILE = 100
_MOST_CLASSES_ON_A_TERMINAL = 8
_SEPARATOR = ";"
_LIST_SIGNS = re.compile(r"[;,|\t\n\[{]")
_NO_LABEL = "-"


def multi_label_lines(
    predictions: Iterable["Prediction"], form: str, classes: list[str]
) -> Iterator[str]:
    """Write the predictions in the format `form`, as lines without their ends."""
    most = _MOST_CLASSES_ON_A_TERMINAL if form == "table" else _MOST_CLASSES_IN_A_FILE
    has_all = len(classes) <= most
    if form == "csv":
        return _csv_lines(predictions, classes, has_all)
    if form == "jsonl":
        return (_json_line(prediction, has_all) for prediction in predictions)
    if has_all:
        return _table_of_classes(predictions, classes)
    return _table_of_labels(predictions)


def _csv_lines(
    predictions: Iterable["Prediction"], classes: list[str], has_all: bool
) -> Iterator[str]:
    # Joined, such names could not be told apart again, or a spreadsheet would run them.
    needs_lists = any(_LIST_SIGNS.search(name) or is_formula(name) for name in classes)
    shown = classes if has_all else []
    yield csv_line(["path", "labels", "confidences", *(f"probability_{name}" for name in shown)])
    for prediction in predictions:
        if needs_lists:
            labels = json.dumps(prediction.labels, ensure_ascii=False)
        else:
            labels = _SEPARATOR.join(prediction.labels)
        confidences = _SEPARATOR.join(f"{share:.6f}" for share in prediction.confidences)
        cells = [as_path(prediction.path), labels, confidences]
        if has_all:
            cells += [f"{share:.6f}" for share in prediction.probabilities.values()]
        yield csv_line(cells)


def _json_line(prediction: "Prediction", has_all: bool) -> str:
    row: dict[str, object] = {
        "path": prediction.path,
        "labels": prediction.labels,
        "confidences": [round(share, 6) for share in prediction.confidences],
    }
    if has_all:
        shares = prediction.probabilities
        row["probabilities"] = {name: round(share, 6) for name, share in shares.items()}
    return json.dumps(row)


def _table_of_classes(predictions: Iterable["Prediction"], classes: list[str]) -> Iterator[str]:
    """A column for each class, between the labels and the path."""
    titles = [printable(name).rjust(len("100.0%")) for name in classes]
    width = min(WIDEST_LABEL, max(len("labels"), len(printable(", ".join(classes)))))
    yield "  ".join(["labels".ljust(width), *titles, "path"])
    for prediction in predictions:
        labels = printable(", ".join(prediction.labels)) or _NO_LABEL
        shares = zip(prediction.probabilities.values(), titles, strict=True)
        cells = [f"{share:.1%}".rjust(len(title)) for share, title in shares]
        yield "  ".join([labels.ljust(width), *cells, printable(prediction.path)])


def _table_of_labels(predictions: Iterable["Prediction"]) -> Iterator[str]:
    yield f"{'labels':<{WIDEST_LABEL}}  path"
    for path, labels, confidences, _ in predictions:
        pairs = (f"{label} {share:.1%}" for label, share in zip(labels, confidences, strict=True))
        yield f"{printable(', '.join(pairs)) or _NO_LABEL:<{WIDEST_LABEL}}  {printable(path)}"

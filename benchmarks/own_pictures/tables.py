"""Unpacks the benchmarks' data sets, and writes the tables with their fixed test splits."""

import csv
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

_NO_GARMENT = ("Not sure", "Other", "Skip")


def clothing_table(archive: Path, folder: Path) -> Path:
    """Return a table whose test split is the senders with a number that divides by 5."""
    home = _unpacked(archive, folder) / "clothing"
    rows = []
    for row in read_table(home / "images.csv"):
        image, sender = f"images/{row['image']}.jpg", int(row["sender_id"])
        if row["label"] not in _NO_GARMENT and (home / image).exists():
            rows.append([image, row["label"], sender, "train" if sender % 5 else "test"])
    return write_table(home / "table.csv", ["image", "label", "sender", "split"], rows)


def scenes_table(archive: Path, folder: Path) -> Path:
    """Return a multi-label table whose test split is every fifth picture."""
    home = _unpacked(archive, folder) / "scenes"
    rows = [
        [f"images/{row['Filenames']}", row["labels"], "train" if number % 5 else "test"]
        for number, row in enumerate(read_table(home / "miml_labels_2.csv"))
    ]
    return write_table(home / "table.csv", ["image", "label", "split"], rows)


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def _unpacked(archive: Path, folder: Path) -> Path:
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)
    return folder

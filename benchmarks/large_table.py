"""Time and memory from a table of labels to drawn splits, as the number of rows grows.

python -m benchmarks.large_table [--millions 1 10] [--kinds names ids paths multi-label]

The table is a real CSV file, in another order than the images, with 1,000 classes and a group for
every 8 rows. The list of images is made in memory: benchmarks.large_index measures listing.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.measure import describe_machine, measure
from ringdance.data.files.file_list import FileList
from ringdance.data.files.list_cache import Listing

_KINDS = {
    "names": "0000012345.jpg",
    "ids": "12345, for 0000012345.jpg",
    "paths": "part12/0000000345.jpg",
    "multi-label": "0000012345.jpg, with two of 50 labels",
}
_FOLDER_FILES = 1000
_GROUP_ROWS = 8
_DIGITS = 10
_MIB = 2**20


def _joined(*parts: Any) -> Any:
    texts = [part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts]
    return pc.binary_join_element_wise(*texts, "")


def _names(numbers: np.ndarray, kind: str) -> Any:
    """With paths, every folder has the same names."""
    numbers = numbers % _FOLDER_FILES if kind == "paths" else numbers
    return _joined(pc.utf8_lpad(_joined(numbers), _DIGITS, "0"), ".jpg")


def _write_table(path: Path, count: int, kind: str) -> None:
    random = np.random.default_rng(0)
    numbers = random.permutation(count)
    files = _names(numbers, kind)
    labels = _joined("class", random.integers(0, 1000, count))
    if kind == "ids":
        files = _joined(numbers)
    elif kind == "paths":
        files = _joined("part", numbers // _FOLDER_FILES, "/", files)
    elif kind == "multi-label":
        labels = _joined(
            "tag", random.integers(0, 50, count), "|tag", random.integers(0, 50, count)
        )
    table = pa.table({"image": files, "label": labels, "subject": numbers // _GROUP_ROWS})
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def _listing(folder: Path, count: int, kind: str) -> Listing:
    numbers = np.arange(count)
    length = _DIGITS + len(".jpg")
    files = FileList(
        str(folder),
        [f"part{number}" for number in range(count // _FOLDER_FILES + 1)],
        (numbers // _FOLDER_FILES).astype(np.int32),
        np.frombuffer(_names(numbers, kind).buffers()[2], np.uint8, count * length).copy(),
        (numbers + 1) * length,
        np.zeros(count, np.int32),
    )
    return Listing(files, {})


def _read(table: Path, count: int, kind: str) -> None:
    from ringdance.data.readers.source import Source, find_files
    from ringdance.data.split_drawing import draw_splits
    from ringdance.data.tables import labelling
    from ringdance.data.tables.options import TableOptions

    imported = psutil.Process().memory_info().rss
    listing = _listing(table.parent, count, kind)
    options = TableOptions(group_column="subject", multi_label=kind == "multi-label")
    began = time.perf_counter()
    with mock.patch.object(labelling, "list_images", return_value=listing):
        data = find_files(Source(table, table=options))
    assert data is not None and len(data.train) == count
    reading = time.perf_counter() - began
    _, split_file = draw_splits(data, 0.1, 0.1, 0)
    assert split_file is not None
    with open(os.devnull, "wb") as nowhere:
        split_file.write(nowhere)
    print(json.dumps([reading, time.perf_counter() - began - reading, imported / _MIB]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write or options.read:
        step = _write_table if options.write else _read
        return step(options.write or options.read, round(options.millions[0] * 1e6), *options.kinds)

    print(describe_machine("pyarrow", "numpy"))
    print("| Rows | Cells | Seconds to read | To draw the splits | Peak MiB |\n" + "|---" * 5 + "|")
    for kind in options.kinds:
        for millions in options.millions:
            with tempfile.TemporaryDirectory() as scratch:
                table = Path(scratch, "labels.csv")
                command = [sys.executable, "-m", __spec__.name, "--millions", millions]
                # A child's peak begins at its parent's size, so this process must stay small.
                measure([*command, "--kinds", kind, "--write", table])
                run = measure([*command, "--kinds", kind, "--read", table])
            reading, drawing, imported = json.loads(run.output.splitlines()[-1])
            figures = f"{reading:.1f} | {drawing:.1f} | {run.peak_mib - imported:,.0f}"
            print(f"| {round(millions * 1e6):,} | {_KINDS[kind]} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

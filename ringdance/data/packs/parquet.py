"""Hugging Face's parquet files as the source of a pack."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ringdance.data.files.class_map import are_wnids, class_order, imagenet_classes, renumber
from ringdance.data.files.file_list import FileList
from ringdance.data.files.listing import is_hidden, subfolders
from ringdance.data.packs.plans import Plan, SplitPlan
from ringdance.data.packs.shards import Original
from ringdance.data.pixels.decoding import BrokenImage
from ringdance.disk.archives import check_unpacked_size
from ringdance.disk.limits import Refused
from ringdance.disk.reading import cannot_read, open_file, parse_json, within_memory
from ringdance.disk.walking import levels
from ringdance.utils import UserError, printable, some_of

_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class")
_ROWS_AT_ONCE = 64
# Equal rows take no space in the file, but each needs about this much in the plan of a pack.
_BYTES_PER_ROW = 100


def find_parquet(path: Path, depth: int = 2) -> list[Path]:
    """The files of the shallowest level that has any."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" and path.exists() else []
    for level in levels(path, depth, subfolders):
        found = [file for folder in level for file in folder.glob("*.parquet")]
        visible = sorted(file for file in found if not is_hidden(file.name))
        if visible:
            return visible
    return []


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        open_file(path).close()  # pyarrow would wait on a pipe.
        with within_memory(path), pyarrow.parquet.ParquetFile(path) as file:
            _check_size(file, path)
            yield file
    except Refused as error:
        raise cannot_read(error, path, error.remedy) from error
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise _not_whole(path, str(error).partition("\n")[0]) from error


def _not_whole(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is not a whole parquet file ({cause}).\n"
        "Download it again. A clone made without Git LFS holds only pointers."
    )


def _row_groups(file: Any) -> list[Any]:
    return [file.metadata.row_group(number) for number in range(file.num_row_groups)]


def _check_size(file: Any, path: Path) -> None:
    groups = _row_groups(file)
    unpacked_bytes = sum(g.total_byte_size + g.num_rows * _BYTES_PER_ROW for g in groups)
    check_unpacked_size(unpacked_bytes, path.stat().st_size, path)


@dataclass(frozen=True)
class RowGroups:
    path: Path
    column: str
    groups: list[int]
    first_row: int

    def __iter__(self) -> Iterator[Original]:
        with _opened(self.path) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, self.groups, [self.column])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            count = sum(file.metadata.row_group(group).num_rows for group in self.groups)
            rows = range(self.first_row, self.first_row + count)
            for row, cell in zip(rows, cells, strict=True):  # A damaged page can lose rows.
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                yield f"row {row} of {self.path}", content or BrokenImage("it holds no bytes")


def plan_parquet(files: list[Path], shard_bytes: int) -> Plan:
    by_split = _by_split(files)
    train = by_split.get("train", [])
    val = next((by_split[s] for s in ("validation", "valid", "val", "test") if s in by_split), [])
    image_column, label_column, names = _columns((train or val)[0])
    train_labels, val_labels = (_labels(split, label_column, names) for split in (train, val))
    notes: tuple[str, ...] = ()
    if train and val and set(val_labels) == {None}:
        notes, val, val_labels = (f"{val[0]} has no labels, so its split is left out",), [], []
    classes = names or class_order(filter(None, train_labels or val_labels))
    splits = {}
    for split, paths, labels in (("train", train, train_labels), ("val", val, val_labels)):
        strays = set(labels) - set(classes)
        if strays:
            kinds = printable(some_of(sorted(label or "none" for label in strays)))
            raise UserError(
                f"{paths[0]} or a file of its split has labels that are no class: {kinds}.\n"
                "Pack files in which every row has a class of the training split."
            )
        numbers = renumber(np.arange(len(labels)), [str(label) for label in labels], classes)
        splits[split] = _plan(paths, image_column, numbers, shard_bytes)
    return Plan("imagenet" if are_wnids(classes) else "folder", classes, splits, notes)


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    by_split: dict[str, list[Path]] = {}
    for file in files:
        match = _SPLIT.search(file.name.lower()) or _SPLIT.search(file.parent.name.lower())
        by_split.setdefault(match[1] if match else "", []).append(file)
    if set(by_split) == {""}:
        by_split = {"train": files}
    for split, paths in by_split.items():
        folders = sorted({str(path.parent) for path in paths})
        if len(folders) > 1:
            raise UserError(
                f"Several folders hold a {split} split: {some_of(folders)}.\n"
                "Name the folder of one configuration."
            )
        total = re.search(r"-of-(\d+)", paths[0].name)
        if total and len(files) > 1 and split != "test" and len(paths) != int(total[1]):
            raise UserError(
                f"{folders[0]} has {len(paths)} of the {int(total[1])} files of the {split} split."
                "\nFinish the download. To pack a part, remove -of-N from the files' names."
            )
    return by_split


def _columns(path: Path) -> tuple[str, str, list[str] | None]:
    """The column of images, that of labels, and the class names if the file has them."""
    with _opened(path) as file:
        schema = file.schema_arrow
        column_names = schema.names  # Here, since damaged names fail only when they are read.
    image = next(
        (f.name for f in schema if re.search(r"^(large_)?binary|bytes:", str(f.type))), None
    )
    named = _class_names(schema.metadata, path)
    label = next((name for name in (*_LABEL_COLUMNS, *named) if name in column_names), None)
    if image is None or label is None:
        raise UserError(
            f"{path} has the columns {some_of(column_names, 10)}, and none is "
            f"{'a label' if image else 'an image'}.\n"
            "Pack files with a column of encoded images, and one named label."
        )
    names = named.get(label)
    # ImageNet's names are words, two of which repeat. They are in the order of the wnids.
    if names and len(names) == len(imagenet_classes()) and names[0].startswith("tench"):
        return image, label, imagenet_classes()
    if names and len(set(names)) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names)]
    return image, label, names


def _class_names(metadata: Any, path: Path) -> dict[str, list[str]]:
    """By column, from Hugging Face's description. Labels are used as they are if it is unsound."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, Refused):
        features = parse_json(metadata[b"huggingface"], path)["info"]["features"]
        return {
            column: [str(name) for name in about["names"]]
            for column, about in features.items()
            if "names" in about
        }
    return {}


def _labels(paths: list[Path], column: str, names: list[str] | None) -> list[str | None]:
    def name_of(value: object) -> str | None:
        if value is None or value == -1:
            return None
        is_named = names and isinstance(value, int) and 0 <= value < len(names)
        return names[value] if is_named else str(value)  # type: ignore[index,call-overload]

    labels: list[str | None] = []
    for path in paths:
        if _columns(path)[1:] != (column, names):
            raise UserError(
                f"{path} has other classes than the rest.\nPack one data set at a time."
            )
        with _opened(path) as file:
            values = file.read([column]).column(0).to_pylist()
            if len(values) != sum(group.num_rows for group in _row_groups(file)):
                raise _not_whole(path, "it has another number of labels than of rows")
            labels += map(name_of, values)
    return labels


def _plan(paths: list[Path], column: str, labels: np.ndarray, shard_bytes: int) -> SplitPlan:
    """A shard takes whole row groups, since reading one row costs as much as its group."""
    parts: list[RowGroups] = []
    counts: list[int] = []
    for path in paths:
        with _opened(path) as file:
            groups = _row_groups(file)
        row, filled = 0, shard_bytes
        for number, group in enumerate(groups):
            if filled >= shard_bytes:
                parts.append(RowGroups(path, column, [], row))
                counts.append(0)
                filled = 0
            parts[-1].groups.append(number)
            counts[-1] += group.num_rows
            row, filled = row + group.num_rows, filled + group.total_byte_size
    names = [f"{sample:09d}" for sample in range(len(labels))]
    shards = np.split(np.arange(len(labels)), np.cumsum(counts)[:-1]) if counts else []
    return SplitPlan(FileList.of(names=names, labels=labels), shards, parts.__getitem__)

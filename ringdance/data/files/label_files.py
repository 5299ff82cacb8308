"""The labels of a flat folder of images: ImageNet's devkit, meta.bin, or a table."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from ringdance.data.files.class_map import WNID
from ringdance.data.files.listing import composed, is_hidden, is_image_name
from ringdance.disk import limits
from ringdance.disk.archives import DamagedArchive, open_zip, read_members
from ringdance.disk.paths import real_path
from ringdance.disk.reading import open_file, read_file, within_memory
from ringdance.utils import UserError, decode_text, did_you_mean, printable, some_of

_DEVKIT = "ILSVRC2012_devkit_t12"
# Within one folder, the first that exists is taken.
_PLACES = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    *(_DEVKIT, f"dev/{_DEVKIT}", "devkit", f"{_DEVKIT}.tar.gz", f"{_DEVKIT}.tar"),
    "meta.bin",
)
_IMAGE_NUMBER = re.compile(r"ilsvrc2012_val_(\d{8})")
_GROUND_TRUTH = "validation_ground_truth.txt"
_SYNSET_FILES = ("meta.mat", "meta_clsloc.mat")
# What spreadsheets on Windows write. Latin-1 also takes the five bytes that cp1252 lacks.
_CODE_PAGES = ("cp1252", "latin_1")
_LONGEST_CELL_SHOWN = 80

Lookup = Callable[[str], str | None]
"""From an image's `_key` to its class."""


def find_label_file(images: Path) -> Path | None:
    """In or beside `images`. Kaggle's table lies four levels up."""
    for start in (images.absolute(), real_path(images)):
        levels = 4 if start.parent.name == "CLS-LOC" else 1
        for folder in (start, *start.parents[:levels]):
            for place in _PLACES:
                for spelling in (place, place.lower()):
                    if (folder / spelling).exists():
                        return folder / spelling
    return None


def read_labels(path: Path, names: Sequence[str], classes: Collection[str]) -> list[str]:
    """The class of each of the files `names`. A table may use `classes`, or wnids."""
    keys = list(map(_key, names))
    lookup: Lookup
    rows_without_class: dict[str, list[str]] = {}
    if path.is_dir() or path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        lookup = _by_number(_devkit_wnids(path))
    elif path.suffix.lower() == ".bin":
        lookup = _by_number(_meta_bin_wnids(path))
    else:
        with within_memory(path):
            table, rows_without_class = _table(path, set(keys), set(classes))
        lookup = table.get
    labels = list(map(lookup, keys))
    missing = [name for name, label in zip(names, labels, strict=True) if label is None]
    if missing:
        cause = _why_unlabelled(rows_without_class.get(_key(missing[0])), classes)
        raise UserError(
            f"{path} gives no known class for {len(missing):,} of the {len(names):,} validation "
            f"images, such as {printable(missing[0])}: {cause}\n"
            "Correct the labels, name others with --val-labels, or move those images elsewhere."
        )
    return [label for label in labels if label is not None]


def _why_unlabelled(other_cells: list[str] | None, classes: Collection[str]) -> str:
    """`other_cells` are those beside the image's name in its row, or None if it has no row."""
    if other_cells is None:
        return "it has no row for that image."
    if not other_cells:
        return "its row has nothing but the name."
    cells = [printable(cell[:_LONGEST_CELL_SHOWN]) for cell in other_cells]
    by_lower_case = {name.lower(): name for name in classes}
    suggestion = did_you_mean(cells[0], classes)
    if cells[0].lower() in by_lower_case:
        suggestion = f" Did you mean {by_lower_case[cells[0].lower()]}?"
    return f"its row has {some_of(cells)}, and no training class has such a name.{suggestion}"


def _key(name: str) -> str:
    name = composed(name).replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if is_image_name(name) else name


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"The labels in {path} cannot be used: {cause}.\n"
        "Copy the original again, or name another file with --val-labels."
    )


def _by_number(wnids: Sequence[str]) -> Lookup:
    """By the number in the name, so that a missing or a stray file shifts no label."""

    def lookup(key: str) -> str | None:
        match = _IMAGE_NUMBER.fullmatch(key)
        number = int(match[1]) if match else 0
        return wnids[number - 1] if 0 < number <= len(wnids) else None

    return lookup


def _rows(path: Path, content: bytes) -> Iterator[list[str]]:
    """The cells that are not empty, whatever the editor made of separators, quotes and lines."""
    text = io.StringIO(decode_text(content, _CODE_PAGES), newline=None)
    lines = [line for line in text if line.strip()]
    # csv.Sniffer wants equally many cells in each row, which a title or a ragged row defeats.
    separator = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    if 2 * sum(separator in line for line in lines) < len(lines):
        separator = " "
    try:
        for line in lines:  # One at a time, so that a stray quote spoils no other line.
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            cells = [composed(cell.strip()) for cell in row if cell.strip()]
            if cells:
                yield cells
    except csv.Error as error:
        raise _damaged(path, "it is not a table of text") from error


def _table(
    path: Path, keys: Collection[str], classes: Collection[str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each image's class, and the other cells of the rows that have none.

    Rows are recognised by their content, so headers and the order of columns do not matter.
    """
    labels: dict[str, str] = {}
    rows_without_class: dict[str, list[str]] = {}
    for cells in _rows(path, read_file(path, limits.LABEL_TABLE, allow_pipe=True)):
        # Where files and classes are both numbers, only an extension tells them apart.
        names = list(filter(is_image_name, cells)) or cells
        name = next((cell for cell in names if _key(cell) in keys), None)
        if name is None:
            continue
        cells.remove(name)
        found = list(filter(None, (_label(cell, classes) for cell in cells)))
        if not found:
            rows_without_class[_key(name)] = cells
        for label in found or (cells if len(cells) == 1 and not classes else ()):
            if labels.setdefault(_key(name), label) != label:
                raise UserError(
                    f"In {path}, {name} is both {labels[_key(name)]} and {label}.\n"
                    "Give each image one row, and remove other columns that could be a class."
                )
    return labels, rows_without_class


def _label(cell: str, classes: Collection[str]) -> str | None:
    if cell in classes:
        return cell
    first_word = cell.split()[0]  # Kaggle's cell is a wnid followed by a box.
    return first_word if WNID.fullmatch(first_word) else None


def _devkit_wnids(path: Path) -> list[str]:
    """Line k of the ground truth is image k's ID in meta.mat, which is not the class's index."""
    files = _devkit_files(path)
    truth = next((files[name] for name in files if name.endswith(_GROUND_TRUTH)), None)
    synsets = next((files[name] for name in _SYNSET_FILES if name in files), None)
    if truth is None or synsets is None:
        lacking = f"ILSVRC2012_{_GROUND_TRUTH}" if truth is None else "meta.mat"
        raise _damaged(path, f"it lacks data/{lacking}")
    wnids = _read_synsets(path, synsets)
    rows = list(_rows(path, truth))
    wrong = next((row for row in rows if len(row) > 1 or row[0] not in wnids), None)
    if wrong:
        raise _damaged(path, f"the ground truth has {' '.join(wrong)[:40]!r} in place of an ID")
    return [wnids[row[0]] for row in rows]


def _devkit_files(path: Path) -> Mapping[str, bytes]:
    def is_wanted(name: str) -> bool:
        return not is_hidden(name) and (name in _SYNSET_FILES or name.endswith(_GROUND_TRUTH))

    if path.is_dir():
        found = [*path.glob("*/data/*"), *path.glob("*"), *path.glob("data/*")]
        wanted = [file for file in found if is_wanted(file.name)]
        return {file.name: read_file(file, limits.DEVKIT_FILE) for file in wanted}
    try:
        members = read_members(path, is_wanted, limits.DEVKIT_FILE)
    except DamagedArchive as error:
        raise _damaged(path, "it is not a whole tar archive") from error
    return {member.name: content for member, content in members.items()}


def _read_synsets(path: Path, content: bytes) -> dict[str, str]:
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(content), squeeze_me=True)["synsets"]
        return {str(int(synset[0])): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # A damaged file raises nearly any exception.
        raise _damaged(path, "its meta.mat holds no synsets") from error


def _meta_bin_wnids(path: Path) -> list[str]:
    import torch

    with open_file(path) as file:
        limits.DEVKIT_FILE.check(path.stat().st_size, path)
        try:
            if zipfile.is_zipfile(file):
                open_zip(file, path).close()  # For its limits, since torch has none.
            file.seek(0)
            _, wnids = torch.load(file, weights_only=True)
            return [WNID.findall(wnid)[0] for wnid in wnids]
        except limits.Refused:
            raise
        except Exception as error:
            raise _damaged(path, "it is not the meta.bin that torchvision writes") from error

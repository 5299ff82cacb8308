"""What a user names as data, and the image files behind it. It imports no torch."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ringdance.data.digests import split_digest
from ringdance.data.files.file_list import UNSEEN_LABELS, FileData
from ringdance.data.files.folders import read_folders
from ringdance.data.files.layouts import (
    Places,
    choose_places,
    find_places,
    refuse_missed_training_split,
)
from ringdance.data.files.zips import as_place
from ringdance.data.packs.manifest import MANIFEST, is_pack, open_pack
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.pixels.frames import SQUARE, Frame
from ringdance.data.readers.cifar_layouts import looks_like_cifar, names_cifar
from ringdance.data.tables.data import read_table_data
from ringdance.data.tables.finding import is_table_name
from ringdance.data.tables.options import TableOptions
from ringdance.disk.reading import cannot_read
from ringdance.utils import UserError

DEFAULT_FOLDER = Path("data")
GENERATED = ("demo", "synthetic")
CIFAR = ("cifar10", "cifar100")
BUILT_IN = (*CIFAR, "imagenet", "folder", *GENERATED)


def is_own_dataset(name: str | None) -> bool:
    """Whether the setting `dataset` names a user's own `Dataset`."""
    return name is not None and name not in BUILT_IN


@dataclass(frozen=True)
class Source:
    """`class_count`, `image_size` and `synthetic_count` shape synthetic data only.

    With `val_only`, the training images may be left unread. `seed` is for a user's `Dataset`.
    `frame` gives small images their shape when they are decoded into memory. With `open_set`, the
    other splits may have classes that the training images lack.
    """

    path: Path | None = None
    dataset: str | None = None
    mirror: str | None = None
    mirror_checksum: str | None = None
    class_count: int = 10
    image_size: int = 32
    synthetic_count: int = 10_000
    train_dir: Path | None = None
    val_dir: Path | None = None
    val_labels: Path | None = None
    val_only: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    max_broken: int | None = None
    may_download: bool = True
    seed: int = 0
    test_dir: Path | None = None
    class_folders: Literal["top", "leaf"] = "top"
    table: TableOptions = field(default_factory=TableOptions)
    frame: Frame = SQUARE
    open_set: bool = False

    @property
    def location(self) -> Path | None:
        """Where the files are looked for. None if there are none, or only the splits are named."""
        if self.dataset in GENERATED:
            return None
        has_named_parts = self.train_dir or self.val_dir or self.table.labels
        if self.path or has_named_parts or is_own_dataset(self.dataset):
            return self.path
        return DEFAULT_FOLDER

    @property
    def pack(self) -> Path | None:
        """The folder of the pack that is named, if the data is one."""
        path = self.location
        if path is None or is_own_dataset(self.dataset):
            return None
        if path.name == MANIFEST:
            path = path.parent
        return path if is_pack(path) else None


@contextlib.contextmanager
def reading(source: Source) -> Iterator[None]:
    """Turn an `OSError` from this block into a `UserError` that names the data."""
    try:
        yield
    except OSError as error:
        remedy = "Check its permissions, or copy the data to a place that you can read."
        raise cannot_read(error, source.location or "The data", remedy) from error


def looks_like_data(path: Path) -> bool:
    """A quick guess from names."""
    try:
        if path.is_file() and is_table_name(path.name):
            return True
        return is_pack(path) or bool(path.is_dir() and find_places(path)) or looks_like_cifar(path)
    except UserError:  # It has images, in a layout that needs a flag.
        return True
    except OSError:
        return False


def find_files(source: Source) -> FileData | None:
    """The image files that `source` names. None if it is CIFAR, made by the program, or nothing."""
    named = {
        "--train-dir": source.train_dir,
        "--val-dir": source.val_dir,
        "--val-labels": source.val_labels,
        "--test-dir": source.test_dir,
    }
    with reading(source):
        for flag, path in named.items():
            if path and not as_place(path).exists():
                raise UserError(f"{flag} {path} does not exist.\nCorrect the path.")
        pack, is_generated = source.pack, source.dataset in GENERATED
        files = None if pack or is_generated else _table_or_folders(source)
        if files is None:
            files = open_pack(pack) if pack else None
            flags = [flag for flag, path in named.items() if path]
            _refuse_unused_flags(source, flags, files)
    return replace(files, name=source.dataset or files.name) if files else None


def _table_or_folders(source: Source) -> FileData | None:
    path, version = source.path, source.decoding.version
    if path is None and source.dataset not in (None, *CIFAR):
        path = source.location
    if path and path.is_dir() and _may_be_cifar(path, source.dataset) and looks_like_cifar(path):
        return None
    files = read_table_data(
        path,
        source.table,
        train_dir=source.train_dir,
        val_dir=source.val_dir,
        test_dir=source.test_dir,
        val_labels=source.val_labels,
        val_only=source.val_only,
        search=version > 1 and source.class_folders == "top",
    )
    if files and source.open_set:
        notes = tuple(note for note in files.notes if not note.startswith(UNSEEN_LABELS))
        files = replace(files, notes=notes)
    if files:
        return replace(files, digest=split_digest(files.train, files.label_sets), from_table=True)
    places = _places(source, path)
    if places is None:
        return None
    return read_folders(
        places, source.val_labels, source.val_only, source.class_folders, version, source.open_set
    )


def _places(source: Source, path: Path | None) -> Places | None:
    place = as_place(path) if path else None
    if place and not place.is_dir():
        return None
    folders = source.train_dir, source.val_dir, source.test_dir
    places = choose_places(place, *folders, source.decoding.version)
    if places is None:
        return None
    if not (source.val_only or source.val_dir):
        refuse_missed_training_split(places)
    if source.val_only and not (places.val or source.train_dir):
        places = places._replace(train=None, val=places.train, val_is_test=False)
    if source.val_labels and not places.val:
        raise UserError("--val-labels has no validation images to label.\nAdd --val-dir DIR.")
    return places


def _refuse_unused_flags(source: Source, folder_flags: list[str], pack: FileData | None) -> None:
    """A pack, CIFAR and generated data bring their own labels and splits."""
    if source.path and not pack and not as_place(source.path).exists():
        return  # That is the error to report.
    if source.class_folders != "top":
        folder_flags = [*folder_flags, "--class-folders"]
    table_flags = source.table.typed_flags
    if pack and pack.train.groups is not None:
        table_flags = [flag for flag in table_flags if flag != "--group-column"]
    for flags, kind in ((folder_flags, "image folders"), (table_flags, "a table of labels")):
        if flags:
            remedy = "Give it to `ringdance data pack`." if pack else "Leave out one of the two."
            raise UserError(
                f"{flags[0]} goes with {kind}, which {source.path or source.dataset} is not.\n"
                f"{remedy}"
            )


def _may_be_cifar(folder: Path, dataset: str | None) -> bool:
    """Looking for CIFAR lists every subfolder, which is too much for a million images."""
    return dataset in CIFAR or (dataset is None and any(map(names_cifar, os.listdir(folder))))

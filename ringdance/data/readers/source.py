"""What a user names as data, and the image files behind it. It imports no torch."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ringdance.data.files.file_list import FileData
from ringdance.data.files.folders import read_folders
from ringdance.data.files.layouts import Places, find_places
from ringdance.data.packs.manifest import MANIFEST, is_pack, open_pack
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.readers.cifar_layouts import looks_like_cifar, names_cifar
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

    @property
    def location(self) -> Path | None:
        """Where the files are looked for. None if there are none, or only the splits are named."""
        if self.dataset in GENERATED:
            return None
        if self.path or self.train_dir or self.val_dir or is_own_dataset(self.dataset):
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
    with contextlib.suppress(OSError, UserError):
        return is_pack(path) or bool(path.is_dir() and find_places(path)) or looks_like_cifar(path)
    return False


def find_files(source: Source) -> FileData | None:
    """The image files that `source` names. None if it is CIFAR, made by the program, or nothing."""
    named = {
        "--train-dir": source.train_dir,
        "--val-dir": source.val_dir,
        "--val-labels": source.val_labels,
    }
    with reading(source):
        for flag, path in named.items():
            if path and not path.exists():
                raise UserError(f"{flag} {path} does not exist.\nCorrect the path.")
        places = None if source.pack or source.dataset in GENERATED else _places(source)
        flags = [flag for flag, path in named.items() if path]
        if places is None and flags:
            raise UserError(
                f"{flags[0]} goes with image folders, which {source.path or source.dataset} is "
                "not.\nLeave out one of the two."
            )
        pack = source.pack
        if pack:
            files = open_pack(pack)
        elif places:
            files = read_folders(places, source.val_labels, source.val_only)
        else:
            return None
    return replace(files, name=source.dataset or files.name)


def _places(source: Source) -> Places | None:
    path, places = source.path, Places()
    if path is None and source.dataset not in (None, *CIFAR):
        path = source.location
    if path:
        if not path.is_dir() or (_may_be_cifar(path, source.dataset) and looks_like_cifar(path)):
            return None
        found = find_places(path)
        if found is None:
            return None
        places = found
    elif not (source.train_dir or source.val_dir):
        return None
    if source.val_dir:
        places = Places(places.train, source.val_dir)
    if source.val_only and not (places.val or source.train_dir):
        places = Places(val=places.train)
    if source.val_labels and not places.val:
        raise UserError("--val-labels has no validation images to label.\nAdd --val-dir DIR.")
    return places._replace(train=source.train_dir or places.train)


def _may_be_cifar(folder: Path, dataset: str | None) -> bool:
    """Looking for CIFAR lists every subfolder, which is too much for a million images."""
    return dataset in CIFAR or (dataset is None and any(map(names_cifar, os.listdir(folder))))

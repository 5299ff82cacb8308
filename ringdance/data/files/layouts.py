"""Where in a folder the training and the validation images lie."""

import os
from pathlib import Path
from typing import NamedTuple

from ringdance.data.files.listing import holds_images, subfolders
from ringdance.disk.walking import levels
from ringdance.utils import UserError

# In the order of preference.
_TRAIN_NAMES = ("train", "training", "ilsvrc2012_img_train", "ilsvrc2012_img_train.tar")
_VAL_NAMES = ("val", "valid", "validation", "ilsvrc2012_img_val", "ilsvrc2012_img_val.tar")
_TEST_NAMES = ("test", "testing")
_KAGGLE_TREE = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_MOST_WRAPPERS = 3
_SEARCH_DEPTH = 3


class Places(NamedTuple):
    """Each is a folder or a tar file. A `test` split serves as `val` if it has labels."""

    train: Path | None = None
    val: Path | None = None
    val_is_test: bool = False


def find_places(path: Path) -> Places | None:
    """The splits of `path`. A folder of classes is a training split. None if it has no images."""
    for _ in range(_MOST_WRAPPERS + 1):
        path = next((path / tree for tree in _KAGGLE_TREE if (path / tree).is_dir()), path)
        folders = _readable_subfolders(path)
        places = _splits(path, folders)
        if places:
            return places
        if len(folders) != 1 or holds_images(folders[0]):
            return Places(path) if _has_images(path, _SEARCH_DEPTH + 1) else None
        path = folders[0]
    return None


def _readable_subfolders(folder: Path) -> list[Path]:
    return [inner for inner in subfolders(folder) if os.access(inner, os.R_OK)]


def _has_images(folder: Path, depth: int = _SEARCH_DEPTH) -> bool:
    below = levels(folder, depth, _readable_subfolders)
    return any(holds_images(inner) for level in below for inner in level)


def _splits(path: Path, folders: list[Path]) -> Places | None:
    entries = [*folders, *path.glob("*.[tT][aA][rR]")]
    train, val, test = (_named(entries, names) for names in (_TRAIN_NAMES, _VAL_NAMES, _TEST_NAMES))
    if not (train or val or test):
        return None
    # Among bus, car and train, or beside "invalid", the name is a class's.
    if not (train and (train.is_file() or subfolders(train))):
        names = (*_TRAIN_NAMES, *_VAL_NAMES, *_TEST_NAMES)
        if any(holds_images(folder) for folder in folders if folder.name.lower() not in names):
            return None
    return Places(train, val or test, val_is_test=val is None)


def _named(entries: list[Path], names: tuple[str, ...]) -> Path | None:
    for name in names:
        found = [entry for entry in entries if entry.name.lower() == name]
        if len(found) > 1:
            raise UserError(
                f"There are both {found[0]} and {found[1]}.\n"
                "Rename one, or choose with --train-dir and --val-dir."
            )
        # Unpacking ImageNet often leaves an empty folder beside the tar file.
        if found and (found[0].is_file() or _has_images(found[0])):
            return found[0]
    return None

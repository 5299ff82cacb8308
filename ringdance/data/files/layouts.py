"""Where in a folder or a zip archive the training, validation and test images lie."""

import itertools
from pathlib import Path
from typing import NamedTuple

from ringdance.data.files.listing import (
    has_images,
    holds_images,
    readable_subfolders,
    subfolders,
    zips_in,
)
from ringdance.data.files.named_splits import (
    Splits,
    recognise_splits,
    splits_among_classes,
    which_are_splits,
)
from ringdance.data.files.split_names import is_images_name, is_mask_name
from ringdance.data.files.zips import Place, ZipPath, as_place, is_same_place
from ringdance.utils import UserError, some_of

# In the order of preference.
_TRAIN_NAMES = ("train", "training", "ilsvrc2012_img_train", "ilsvrc2012_img_train.tar")
_VAL_NAMES = ("val", "valid", "validation", "ilsvrc2012_img_val", "ilsvrc2012_img_val.tar")
_TEST_NAMES = ("test", "testing")
_KAGGLE_TREE = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_MOST_WRAPPERS = {1: 3, 2: 12}  # By reading version. A zip may keep a whole absolute path.
_SEARCH_DEPTH = 3
_DEEP_SEARCH = 12


class Places(NamedTuple):
    """Each split is a folder, which may lie in a zip archive, or a tar file.

    With `val_is_test`, there is no validation split, and a test split serves as `val` if it has
    labels. `test_is_named` says that the user named `test`. `searched` are the folders that led
    to the splits, and `train_is_guessed` says that the last of them is taken for `train`.
    """

    train: Place | None = None
    val: Place | None = None
    val_is_test: bool = False
    test: Place | None = None
    test_is_named: bool = False
    searched: tuple[Place, ...] = ()
    train_is_guessed: bool = False


def find_places(path: Place, reading_version: int = 2) -> Places | None:
    """The splits of `path`. A folder of classes is a training split. None if it has no images.

    Raises `UserError` if the folders can be understood in two ways.
    """
    return _find(path, reading_version, may_ask=True)


def choose_places(
    path: Place | None,
    train_dir: Path | None = None,
    val_dir: Path | None = None,
    test_dir: Path | None = None,
    reading_version: int = 2,
) -> Places | None:
    """Do as `find_places`, and put the folders that the user named in place of those found."""
    if not (path or train_dir or val_dir or test_dir):
        return None
    places = _find(path, reading_version, may_ask=not train_dir) if path else Places()
    if places is None:
        return None
    if train_dir:
        train = as_place(train_dir)
        if reading_version > 1 and any(is_same_place(train, top) for top in places.searched):
            places = Places()  # The user says that those folders are classes, not splits.
        places = places._replace(train=train, train_is_guessed=False)
    if val_dir:
        val, test = as_place(val_dir), places.test
        if places.val_is_test and reading_version > 1:
            test = places.val
        places = places._replace(val=val, val_is_test=False, test=_unless_same(test, val))
    if test_dir:
        test = as_place(test_dir)
        val_found = places.val if val_dir else _unless_same(places.val, test)
        places = places._replace(val=val_found, test=test, test_is_named=True)
    return places


def refuse_missed_training_split(places: Places) -> None:
    """Raise `UserError` if no training split was found, although other folders hold images."""
    if places.train or not (places.val and places.searched):
        return
    top = places.searched[-1]
    others = [each for each in readable_subfolders(top) if each not in (places.val, places.test)]
    names = [folder.name for folder in others if has_images(folder, _DEEP_SEARCH)]
    if names:
        doubt = f"has {places.val.name}, but no training split is recognised in {some_of(names)}"
        raise which_are_splits(top, doubt)


def _unless_same(found: Place | None, named: Place) -> Place | None:
    """A folder that the user names for one split does not also serve as the one its name says."""
    return None if found and is_same_place(found, named) else found


def _find(path: Place, version: int, may_ask: bool) -> Places | None:
    searched: list[Place] = []
    for _ in range(_MOST_WRAPPERS[version] + 1):
        tree = next((path / tree for tree in _KAGGLE_TREE if (path / tree).is_dir()), None)
        searched += [path, tree] if tree else [path]
        path = searched[-1]
        folders = readable_subfolders(path)
        splits = _usual_splits(path, folders, version)
        if version > 1:
            splits = recognise_splits(path, folders, splits, may_ask)
            if not (splits and splits.train):
                splits = splits_among_classes(path, folders) or splits
        if splits:
            return _places(splits, version)._replace(searched=tuple(searched))
        inner = _wrapped(path, folders, version)
        if inner is None:
            if not has_images(path, _SEARCH_DEPTH + 1, version):
                return None
            return Places(path, searched=tuple(searched), train_is_guessed=True)
        path = inner
    return None


def _places(splits: Splits, version: int) -> Places:
    if splits.val is None:
        return Places(splits.train, splits.test, val_is_test=True)
    return Places(splits.train, splits.val, test=splits.test if version > 1 else None)


def _wrapped(path: Place, folders: list[Place], version: int) -> Place | None:
    """Return the one folder or zip archive in `path` that holds the whole data set, if any."""
    if version == 1:
        return folders[0] if len(folders) == 1 and not holds_images(folders[0], version) else None
    unmasked = list(itertools.islice((f for f in folders if not is_mask_name(f.name)), 2))
    if len(unmasked) == 1 and is_images_name(unmasked[0].name):
        folders = unmasked  # As images/<class> beside segmentations/<class>.
    candidates = _two_with_images(folders)
    if len(candidates) == 1:
        (only,) = candidates
        # A folder of images is a class, unless they are strays beside the data's own folders.
        is_class = holds_images(only) and len(_two_with_images(readable_subfolders(only))) < 2
        return None if is_class else only
    if candidates or holds_images(path):
        return None
    archives = zips_in(path)
    return as_place(archives[0]) if len(archives) == 1 else None


def _two_with_images(folders: list[Place]) -> list[Place]:
    with_images = (folder for folder in folders if has_images(folder, _DEEP_SEARCH))
    return list(itertools.islice(with_images, 2))


def _usual_splits(path: Place, folders: list[Place], version: int) -> Splits | None:
    """Find the splits that have their usual names."""
    tars = [] if isinstance(path, ZipPath) else path.glob("*.[tT][aA][rR]")
    entries = [*folders, *tars]
    train, val = (_named(entries, names, version) for names in (_TRAIN_NAMES, _VAL_NAMES))
    test = _named(entries, _TEST_NAMES, version)
    if not (train or val or test):
        return None
    # Among bus, car and train, or beside "invalid", the name is a class's.
    if not (train and (train.is_file() or subfolders(train))):
        names = (*_TRAIN_NAMES, *_VAL_NAMES, *_TEST_NAMES)
        others = (folder for folder in folders if folder.name.lower() not in names)
        if any(holds_images(folder, version) for folder in others):
            return None
    return Splits(train, val, test)


def _named(entries: list[Place], names: tuple[str, ...], version: int) -> Place | None:
    for name in names:
        found = [entry for entry in entries if entry.name.lower() == name]
        if len(found) > 1:
            raise UserError(
                f"There are both {found[0]} and {found[1]}.\n"
                "Rename one, or choose with --train-dir and --val-dir."
            )
        # Unpacking ImageNet often leaves an empty folder beside the tar file.
        if found and (found[0].is_file() or has_images(found[0], _SEARCH_DEPTH, version)):
            return found[0]
    return None

"""From the places of the splits to labelled file lists under one class map."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ringdance.data.files.class_map import are_wnids, class_order, renumber, used_classes
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.files.label_files import find_label_file, read_labels
from ringdance.data.files.layouts import Places
from ringdance.data.files.listing import composed, list_images, subfolders
from ringdance.data.files.tars import list_tar
from ringdance.disk.paths import real_path
from ringdance.utils import UserError, printable, some_of

_NO_CLASS = ""
_CIFAR100_SHAPE = [5] * 20


@dataclass(frozen=True)
class _Split:
    """The labels of `files` number `folders`, in which `_NO_CLASS` stands for loose images."""

    files: FileList = field(default_factory=FileList.of)
    folders: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        """Those with images."""
        return [name for name in used_classes(self.files.labels, self.folders) if name]

    @property
    def loose(self) -> np.ndarray:
        return np.array([name == _NO_CLASS for name in self.folders], bool)[self.files.labels]

    def under(self, classes: list[str]) -> FileList:
        return self.files.with_labels(renumber(self.files.labels, self.folders, classes))


def read_folders(
    places: Places, val_labels: Path | None = None, val_only: bool = False
) -> FileData:
    """With `val_only`, the training images are not listed if there are others to validate on."""
    train, val = _Split(), _Split()
    names = _folder_names(places.train)
    if places.val:
        val = _labelled_val(places.val, val_labels, names, optional=places.val_is_test)
    if places.train and not (val_only and len(val.files) and set(val.classes) <= set(names)):
        train = _without_loose(_read_split(places.train), places.train)
        if len(train.classes) < 2:
            found = f"only the class {train.classes[0]}" if train.classes else "no class folders"
            raise UserError(
                f"{places.train} has {printable(found)}.\n"
                "Put the images into one folder for each class, and have two classes or more."
            )
        names = [name for name in train.folders if name]
    unknown = sorted(set(val.classes) - set(names))
    if places.train and unknown:
        raise UserError(
            f"{places.val} has {len(unknown):,} class(es) that {places.train} lacks: "
            f"{printable(some_of(unknown))}.\n"
            "Spell each class alike in both, or move those images elsewhere."
        )
    notes = [*train.notes, *val.notes]
    if len(train.files):
        empty = sorted(set(names) - set(train.classes))
        if empty:
            notes.append(f"{places.train} has no image of {printable(some_of(empty))}")
        names = train.classes
    classes = class_order([*names, *val.classes])
    training = train.under(classes)
    name = "imagenet" if are_wnids(classes) else "folder"
    return FileData(name, classes, training, val.under(classes), tuple(notes), training.digest())


def _folder_names(train: Path | None) -> list[str]:
    if train is None or train.is_file():
        return []
    passed = {real_path(train)}
    folders = subfolders(train)
    while len(folders) == 1 and real_path(folders[0]) not in passed:
        passed.add(real_path(folders[0]))
        folders = subfolders(folders[0])
    return [composed(folder.name) for folder in folders]


def _read_split(place: Path) -> _Split:
    if place.is_file():
        return _Split(*list_tar(place))
    files, ignored = list_images(place)
    paths = [composed(path).split("/") if path else [] for path in files.containers]
    with_images = [paths[number] for number in np.flatnonzero(np.bincount(files.container))]
    depth = _class_depth(paths, with_images)
    names = [path[depth] if len(path) > depth else _NO_CLASS for path in paths]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    labels = np.array([numbers[name] for name in names], np.int32)[files.container]
    notes = []
    if ignored:
        kinds = some_of([f"{count:,} {kind}" for kind, count in Counter(ignored).most_common()])
        notes.append(f"{place} has files that are not read as images: {printable(kinds)}")
    return _Split(files.with_labels(labels), list(numbers), tuple(notes))


def _class_depth(paths: list[list[str]], with_images: list[list[str]]) -> int:
    """The level whose folders are the classes. Deeper folders belong to their class."""
    depth = 0
    # A wrapper, as unpacking train.zip into train/ leaves it.
    while sum(len(path) == depth + 1 for path in paths) == 1 and all(
        len(path) > depth + 1 for path in with_images or [[]]
    ):
        depth += 1
    # CIFAR-100 is published as 20 superclasses of 5 classes.
    parents = Counter(path[depth] for path in with_images if len(path) == depth + 2)
    leaves = {path[-1] for path in with_images if path}
    is_cifar100 = list(parents.values()) == _CIFAR100_SHAPE and "aquarium_fish" in leaves
    return depth + is_cifar100


def _without_loose(split: _Split, place: Path) -> _Split:
    loose = split.loose
    if not loose.any():
        return split
    note = f"{place} has {loose.sum():,} image(s) outside the class folders, which are left out"
    return _Split(split.files.select(~loose), split.folders, (*split.notes, note))


def _labelled_val(place: Path, labels: Path | None, classes: list[str], optional: bool) -> _Split:
    split = _read_split(place)
    if not len(split.files):
        raise UserError(f"{place} has no images.\nName a folder of images, or of class folders.")
    # Tiny-ImageNet's val/images is no class.
    is_wrapped = len(split.classes) == 1 and split.classes[0] not in (classes or split.classes)
    is_flat = not split.classes or is_wrapped or split.classes == ["images"]
    unsorted = np.ones(len(split.files), bool) if is_flat else split.loose
    may_be_imagenet = is_flat or are_wnids(split.classes)
    if labels is None and unsorted.any() and may_be_imagenet and not optional:
        labels = find_label_file(place)
    if labels:
        return _labelled(split, unsorted if unsorted.any() else ~unsorted, labels, classes)
    if not is_flat:
        return _without_loose(split, place)
    if optional:
        return _Split(notes=(f"{place} has no labels, so it is not used",))
    raise UserError(
        f"{place} has {len(split.files):,} images in one folder, which is no class of the training "
        "images, and no labels were found.\n"
        f"Sort them into one folder per class, or put LOC_val_solution.csv, ILSVRC2012_devkit_t12, "
        f"meta.bin or val_annotations.txt in {place.parent}, or name a table with --val-labels."
    )


def _labelled(split: _Split, unsorted: np.ndarray, source: Path, classes: list[str]) -> _Split:
    samples = np.flatnonzero(unsorted).tolist()
    found = read_labels(source, [split.files.name(sample) for sample in samples], classes)
    folders = list(dict.fromkeys([*split.folders, *found]))
    labels = split.files.labels.copy()
    labels[samples] = renumber(np.arange(len(found)), found, folders)
    note = f"validation labels from {source}"
    return _Split(split.files.with_labels(labels), folders, (*split.notes, note))

"""From the places of the splits to labelled file lists under one class map."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ringdance.data.files import remarks
from ringdance.data.files.class_folders import ClassFolders, FolderSplit, read_split
from ringdance.data.files.class_map import are_wnids, class_order, renumber
from ringdance.data.files.file_list import FileData
from ringdance.data.files.label_files import find_label_file, read_labels
from ringdance.data.files.layouts import Places
from ringdance.data.files.listing import class_folder_names
from ringdance.data.files.passed_over import beside_notes, unread_notes, unread_pictures
from ringdance.data.files.zips import Place, as_place, is_same_place
from ringdance.utils import UserError, first_line, printable, some_of

TEST_PICKS_BEST = (
    "there is no validation split, so the test split picks best.pt, which flatters its score. "
    "--val-fraction 0.1 validates on training images instead, and scores the test split once"
)


def read_folders(
    places: Places,
    val_labels: Path | None = None,
    val_only: bool = False,
    class_folders: ClassFolders = "top",
    reading_version: int = 2,
    open_set: bool = False,
) -> FileData:
    """With `val_only`, the training images are not listed if there are others to validate on.

    With `open_set`, the other splits may have further classes, which come after the training's.
    """
    reader = _Reader(places, class_folders, reading_version, open_set)
    train, val, test = FolderSplit(), FolderSplit(), FolderSplit()
    names = _class_names(places, reading_version)
    # Validation comes first, since it is quicker to list, unless it needs the training classes.
    has_no_classes = len(names) < 2 and places.train and places.train.is_dir()
    if places.train and (class_folders == "leaf" or has_no_classes):
        train = reader.train(places.train)
        names = [name for name in train.folders if name]
    labels = val_labels and as_place(val_labels)
    if places.val:
        val, labels = reader.val(places.val, labels, names)
    may_skip_train = val_only and len(val.files) and (open_set or set(val.classes) <= set(names))
    if places.train and not (len(train.files) or may_skip_train):
        train = reader.train(places.train)
        names = [name for name in train.folders if name]
    if places.train and places.val and not open_set:
        _refuse_unknown(places.val, val.classes, places.train, names)
    classes = class_order([*(train.classes or names), *val.classes])
    if open_set:  # The training labels, and so their digest, do not depend on the other splits.
        classes = class_order(train.classes or names)
    if places.test:
        test = reader.test(places.test, classes)
        classes = classes or class_order(test.classes)
    if open_set:
        classes += class_order({*val.classes, *test.classes} - {*classes})

    notes = _notes(places, [train, val, test], labels) + remarks.similar_names(classes)
    val_is_test = places.val_is_test and len(val.files) > 0 and reading_version > 1
    if val_is_test and places.train and not val_only:
        notes.append(TEST_PICKS_BEST)
    training = train.under(classes)
    return FileData(
        "imagenet" if are_wnids(classes) else "folder",
        classes,
        training,
        val.under(classes),
        tuple(dict.fromkeys(notes)),
        training.digest(),
        test=test.under(classes),
        val_is_test=val_is_test,
    )


def _class_names(places: Places, reading_version: int) -> list[str]:
    """Name the training classes without listing them. A split that lies among them is none."""
    names = class_folder_names(places.train)
    for other in (places.val, places.test):
        is_among = other and places.train and is_same_place(other.parent, places.train)
        if other and is_among and reading_version > 1:
            names = [name for name in names if name != other.name]
    return names


@dataclass(frozen=True)
class _Reader:
    """Reads each of the splits at `places`, and checks what it needs."""

    places: Places
    class_folders: ClassFolders
    version: int
    open_set: bool

    def train(self, place: Place) -> FolderSplit:
        others = [other for other in (self.places.val, self.places.test) if other]
        apart = others if self.version > 1 else []
        split = read_split(place, self.class_folders, self.version, apart=apart)
        self._refuse_splits_as_classes(place, split)
        classes = split.classes
        if len(classes) < 2:
            found = f"only the class {classes[0]}" if classes else "no class folders"
            raise UserError(
                f"{place} has {printable(found)}.{unread_pictures(split.ignored)}\n"
                "Put the images into one folder for each class, and have two classes or more. "
                "Or name a table of files and labels with --labels."
            )
        split = split.without_loose(place)
        empty = sorted(set(split.folders) - {"", *classes})
        if empty:
            split = split.noting(f"{place} has no image of {printable(some_of(empty))}")
        if self.class_folders == "top":
            split = split.noting(*remarks.nesting_notes(place, split.image_folders))
        elif any("/" in name for name in classes):
            split = split.noting(
                f"folders in {place} share a name, so each class is named by its path"
            )
        if self.places.train_is_guessed:
            split = split.noting(*remarks.split_name_notes(place, classes))
        return split

    def _refuse_splits_as_classes(self, place: Place, split: FolderSplit) -> None:
        if self.places.train_is_guessed and self.version > 1:
            is_top = self.class_folders == "top"
            remarks.refuse_splits_as_classes(place, split.image_folders, is_top)

    def val(
        self, place: Place, labels: Place | None, classes: list[str]
    ) -> tuple[FolderSplit, Place | None]:
        """Return the split, and the file that labels it if there is one."""
        split = self._with_images(place, classes)
        if self.places.train is None and self.class_folders == "top":
            self._refuse_splits_as_classes(place, split)
            split = split.noting(*remarks.nesting_notes(place, split.image_folders))
        is_optional, is_flat = self.places.val_is_test, _is_flat(split, classes)
        unsorted = np.ones(len(split.files), bool) if is_flat else split.loose
        may_be_imagenet = is_flat or are_wnids(split.classes)
        if labels is None and unsorted.any() and may_be_imagenet and not is_optional:
            labels = find_label_file(place)
        if labels:
            chosen = unsorted if unsorted.any() else ~unsorted
            return _labelled(split, chosen, labels, [] if self.open_set else classes), labels
        if not is_flat:
            return split.without_loose(place), None
        if is_optional:
            return FolderSplit(notes=(f"{place} has no labels, so it is not used",)), None
        raise UserError(
            f"{place} has {len(split.files):,} images in one folder, which is no class of the "
            "training images, and no labels were found.\n"
            "Sort them into one folder per class, or put LOC_val_solution.csv, "
            f"ILSVRC2012_devkit_t12, meta.bin or val_annotations.txt in {place.parent}, or name a "
            "table with --val-labels."
        )

    def test(self, place: Place, classes: list[str]) -> FolderSplit:
        """Return the test split. A run does without a faulty one, unless the user has named it."""
        try:
            return self._test(place, classes)
        except (UserError, OSError) as error:
            if self.places.test_is_named:
                raise
            cause = first_line(error)
            if isinstance(error, OSError):
                cause = f"{error.filename or place} cannot be read: {error.strerror}"
            return FolderSplit(notes=(f"{cause}. So the run has no test split",))

    def _test(self, place: Place, classes: list[str]) -> FolderSplit:
        for other in (self.places.train, self.places.val):
            if other and is_same_place(place, other):
                raise UserError(
                    f"{place} is both the test split and another split.\n"
                    "Name test images that the run neither trains nor validates on."
                )
        split = self._with_images(place, classes)
        if _is_flat(split, classes):
            raise UserError(
                f"{place} has no labels: its {len(split.files):,} images are in no folder of a "
                "class.\nSort them into one folder per class, or give a table with --split-column."
            )
        if classes and not self.open_set:
            _refuse_unknown(place, split.classes, self.places.train or self.places.val, classes)
        return split.without_loose(place)

    def _with_images(self, place: Place, classes: list[str]) -> FolderSplit:
        split = read_split(place, self.class_folders, self.version, known=classes)
        if not len(split.files):
            raise UserError(
                f"{place} has no images.{unread_pictures(split.ignored)}\n"
                "Name a folder of images, or of class folders."
            )
        return split


def _is_flat(split: FolderSplit, classes: list[str]) -> bool:
    """Whether the folders give no labels. Tiny-ImageNet's val/images is no class."""
    found = split.classes
    is_wrapped = len(found) == 1 and found[0] not in (classes or found)
    return not found or is_wrapped or found == ["images"]


def _labelled(
    split: FolderSplit, unsorted: np.ndarray, source: Place, classes: list[str]
) -> FolderSplit:
    samples = np.flatnonzero(unsorted).tolist()
    found = read_labels(source, [split.files.name(sample) for sample in samples], classes)
    folders = list(dict.fromkeys([*split.folders, *found]))
    labels = split.files.labels.copy()
    labels[samples] = renumber(np.arange(len(found)), found, folders)
    labelled = replace(split, files=split.files.with_labels(labels), folders=folders)
    return labelled.noting(f"validation labels from {source}")


def _refuse_unknown(
    place: Place, found: list[str], train: Place | None, classes: Collection[str]
) -> None:
    unknown = sorted(set(found) - set(classes))
    if not unknown:
        return
    spellings = {remarks.plain_spelling(name): name for name in classes}
    hint = ""
    for name in reversed(unknown):
        similar = spellings.get(remarks.plain_spelling(name))
        if similar:
            hint = f' "{name}" differs from "{similar}" only in letter case or spaces.'
    raise UserError(
        f"{place} has {len(unknown):,} class(es) that {train} lacks: "
        f"{printable(some_of(unknown))}.{printable(hint)}\n"
        "Spell each class alike in both, or move those images elsewhere. To validate embeddings on "
        "unseen classes, add --open-set."
    )


def _notes(places: Places, splits: list[FolderSplit], labels: Place | None) -> list[str]:
    """Gather the notes on the training, validation and test split, and on what lies beside them."""
    of_splits = (places.train, places.val, places.test)
    used = [place for place in (*of_splits, labels) if place]
    notes = []
    for place, split in zip(of_splits, splits, strict=True):
        if place:
            notes += [*unread_notes(place, split.ignored, used), *split.notes]
            notes += remarks.mask_notes(place, split.image_folders, split.files)
    around = [top for top in places.searched if not any(is_same_place(top, p) for p in used)]
    return notes + beside_notes(around, used)

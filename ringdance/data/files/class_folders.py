"""One split's images, labelled by the folders that they lie in."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import renumber, used_classes
from ringdance.data.files.file_list import FileList
from ringdance.data.files.file_names import composed
from ringdance.data.files.listing import list_images
from ringdance.data.files.tars import list_tar
from ringdance.data.files.zips import Place, ZipPath, real_place

ClassFolders = Literal["top", "leaf"]
"""Which level of nested folders is the class."""

NO_CLASS = ""
_CIFAR100_SHAPE = [5] * 20


@dataclass(frozen=True)
class FolderSplit:
    """The labels of `files` number `folders`, in which `NO_CLASS` stands for loose images.

    `image_folders` counts the images in each folder, by its path from the level of the classes.
    `ignored` counts the other files by extension.
    """

    files: FileList = field(default_factory=FileList.of)
    folders: list[str] = field(default_factory=list)
    image_folders: Counter[tuple[str, ...]] = field(default_factory=Counter)
    ignored: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        """Those with images."""
        return [name for name in used_classes(self.files.labels, self.folders) if name]

    @property
    def loose(self) -> NDArray[np.bool_]:
        """Whether each image lies outside the class folders."""
        return np.array([name == NO_CLASS for name in self.folders], bool)[self.files.labels]

    def under(self, classes: list[str]) -> FileList:
        """Return the files with the numbers that their classes have among `classes`."""
        return self.files.with_labels(renumber(self.files.labels, self.folders, classes))

    def noting(self, *notes: str) -> Self:
        """Return the split with more notes."""
        return replace(self, notes=(*self.notes, *notes))

    def without_loose(self, place: Place) -> Self:
        """Leave out the images that have no class, with a note."""
        loose = self.loose
        if not loose.any():
            return self
        note = f"{place} has {loose.sum():,} image(s) outside the class folders, which are left out"
        return replace(self, files=self.files.select(~loose)).noting(note)


def read_split(
    place: Place,
    class_folders: ClassFolders = "top",
    reading_version: int = 2,
    known: Collection[str] = (),
    apart: Sequence[Place] = (),
) -> FolderSplit:
    """List the split at `place`. `known` are the training classes, if this is another split.

    The folders `apart` are other splits, which are left out if they lie inside this one.
    """
    if not isinstance(place, ZipPath) and place.is_file():
        return FolderSplit(*list_tar(place, reading_version))
    files, ignored = list_images(place, reading_version)
    paths = [tuple(composed(path).split("/")) if path else () for path in files.containers]
    # A split that is a link lies both where the link is and where it leads.
    links = [real_place(other.parent) / other.name for other in apart]
    for other in (*links, *map(real_place, apart)):
        inner = str(other).removeprefix(f"{files.root}/")
        is_apart = np.array([f"{path}/".startswith(f"{inner}/") for path in files.containers])
        files = files.select(~is_apart[files.container])
        paths = [() if is_out else path for path, is_out in zip(paths, is_apart, strict=True)]
    counts = np.bincount(files.container, minlength=len(paths)).tolist()
    with_images = [path for path, count in zip(paths, counts, strict=True) if count]
    depth = _class_depth(paths, with_images)
    if class_folders == "leaf":
        names = _leaf_names(paths, counts, depth, set(known))
    else:
        names = [path[depth] if len(path) > depth else NO_CLASS for path in paths]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    labels = np.array([numbers[name] for name in names], np.int32)[files.container]
    image_folders = Counter[tuple[str, ...]]()
    for path, count in zip(paths, counts, strict=True):
        if count:
            image_folders[path[depth:]] += count
    return FolderSplit(files.with_labels(labels), list(numbers), image_folders, ignored)


def _class_depth(paths: list[tuple[str, ...]], with_images: list[tuple[str, ...]]) -> int:
    """The level whose folders are the classes. Deeper folders belong to their class."""
    depth = 0
    # A wrapper, as unpacking train.zip into train/ leaves it.
    while sum(len(path) == depth + 1 for path in paths) == 1 and all(
        len(path) > depth + 1 for path in with_images or [()]
    ):
        depth += 1
    # CIFAR-100 is published as 20 superclasses of 5 classes.
    parents = Counter(path[depth] for path in with_images if len(path) == depth + 2)
    leaves = {path[-1] for path in with_images if path}
    is_cifar100 = list(parents.values()) == _CIFAR100_SHAPE and "aquarium_fish" in leaves
    return depth + is_cifar100


def _leaf_names(
    paths: list[tuple[str, ...]], counts: list[int], depth: int, known: set[str]
) -> list[str]:
    """Name the class of each folder that holds images or has no subfolder.

    Two folders never become one class: Greek/character01 is not Latin/character01. So if a name
    occurs twice, all classes are named by their paths.
    """
    parents = {path[:-1] for path in paths}
    leaves = [
        path
        for path, count in zip(paths, counts, strict=True)
        if len(path) > depth and (count or path not in parents)
    ]
    has_repeats = len({path[-1] for path in leaves}) < len(set(leaves))
    by_path = has_repeats or any("/" in name for name in known)
    names = {}
    for path in leaves:
        own = "/".join(path[depth:]) if by_path else path[-1]
        # Another split may have more wrappers, or so few classes that a parent looks like one.
        endings = ("/".join(path[start:]) for start in range(len(path) if by_path else 0))
        names[path] = next((ending for ending in endings if ending in known), own)
    return [names.get(path, NO_CLASS) for path in paths]

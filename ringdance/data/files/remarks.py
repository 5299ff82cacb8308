"""Signs that a tree's folders are not the classes that the user has in mind."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

from ringdance.data.files.file_list import FileList
from ringdance.data.files.named_splits import are_alike, which_are_splits
from ringdance.data.files.split_names import (
    Role,
    ends_in_role,
    is_images_name,
    is_mask_name,
    is_part_name,
    plain_role,
    split_name,
)
from ringdance.data.files.zips import Place
from ringdance.utils import UserError, printable, some_of

ImageFolders = Mapping[tuple[str, ...], int]
"""The number of images in each folder, by its path from the level of the classes."""

_MOST_SPLITS = 4
# Between digits, these tell 1_12 from 11_2. A hyphen elsewhere may be a minus.
_SPACES = re.compile(r"(?<!\d)[\s_]+|[\s_]+(?!\d)|(?<=[^\W\d])-(?=[^\W\d])")
_MASK_WORDS = "mask|seg|segmentation|gt|label|lesion|anno"
_MASK_ENDING = rf"[-_. ](?:{_MASK_WORDS})s?(?:[-_ ]?\d+)?"
_MASK_STEM = re.compile(rf"(.+?){_MASK_ENDING}|(?:{_MASK_WORDS})[-_ ](.+)", re.IGNORECASE)
_MASK_REMEDY = "If they are masks, move them elsewhere, or list the images in a table for --labels"


def refuse_splits_as_classes(place: Place, folders: ImageFolders, is_top: bool) -> None:
    """Raise `UserError` if the folders of `place`, which would be the classes, look like splits.

    `is_top` says that the top folders are the classes, and not the leaves.
    """
    inner = _folder_with_splits(folders)
    if inner:
        raise UserError(
            printable(f"{place / inner} has splits of its own, beside other folders of images.")
            + "\nName the folder of the data set as DATA. If each of these folders is a "
            + printable(f"class, give --train-dir {place}.")
        )
    inside = _subfolders(folders)
    if not (is_top and _are_parallel(inside, folders)):
        return
    if all(map(is_part_name, inside)) or _has_one_to_score_on(list(inside)):
        shared = some_of(next(iter(inside.values())))
        doubt = f"has {some_of(list(inside))}, which look like splits of the classes {shared}"
        raise which_are_splits(place, doubt)


def _subfolders(folders: Iterable[tuple[str, ...]]) -> dict[str, list[str]]:
    """For each top folder that has any, the names of its subfolders that lead to images."""
    inside: dict[str, dict[str, None]] = {}
    for path in folders:
        if len(path) > 1:
            inside.setdefault(path[0], {})[path[1]] = None
    return {name: list(inner) for name, inner in inside.items()}


def _folder_with_splits(folders: ImageFolders) -> str | None:
    """Find a folder below the top that holds a training split and another with its classes."""
    classes: dict[str, dict[Role, list[str]]] = {}
    for path in folders:
        for depth in range(1, len(path) - 1):
            name = split_name(path[depth])
            if name:
                by_role = classes.setdefault("/".join(path[:depth]), {})
                by_role.setdefault(name.role, []).append(path[-1])
    for folder, by_role in classes.items():
        of_train = by_role.pop(Role.TRAIN, [])
        if any(are_alike(of_train, other) for other in by_role.values()):
            return folder
    return None


def _has_one_to_score_on(names: list[str]) -> bool:
    """Whether a few folders are such as learn and final_test, and not pre_test and post_test."""
    if len(names) > _MOST_SPLITS:
        return False
    like_splits = [split_name(name) for name in names if ends_in_role(name)]
    roles = [found.role for found in like_splits if found and found.role is not Role.TRAIN]
    return 0 < len(roles) < len(names)


def _are_parallel(inside: dict[str, list[str]], folders: ImageFolders) -> bool:
    """Whether all top folders hold much the same subfolders."""
    tops = {path[0] for path in folders if path}
    if len(inside) < max(2, len(tops)):
        return False
    first, *others = inside.values()
    return all(are_alike(first, other) for other in others)


def nesting_notes(place: Place, folders: ImageFolders) -> list[str]:
    """Remark on subfolders that are merged into the class above them."""
    masks = set(_mask_folders(folders))
    leaves = [path for path in folders if path and path not in masks]
    classes = {path[0] for path in leaves}
    if len(leaves) == len(classes):
        return []
    inside = _subfolders(leaves)
    for name, inner in inside.items():
        if len(inner) > 1 and set(inner) <= classes - {name}:
            return [
                f"the class {name} of {place} holds folders that are named like the other "
                f"classes ({some_of(inner)}). If it is no class, move it elsewhere. If it is a "
                f"copy of the whole data set, name {place / name} as DATA"
            ]
    example = "/".join(next(path for path in leaves if len(path) > 1))
    note = (
        f"{place} has {len(leaves):,} folders of images, such as {example}, nested in its "
        f"{len(classes):,} classes. "
    )
    if all(plain_role(name) for inner in inside.values() for name in inner):
        return [note + "They are merged. To keep them as splits, give a table with --split-column"]
    note += "--class-folders leaf makes each of them a class"
    if len(inside) <= _MOST_SPLITS and _are_parallel(inside, folders):
        note += f". If {some_of(list(inside))} are splits, name them with --train-dir and --val-dir"
    return [note]


def split_name_notes(place: Place, classes: Iterable[str]) -> list[str]:
    """Remark on classes that are named like splits."""
    names = [name for name in classes if plain_role(name)]
    if not names:
        return []
    return [
        f"{some_of(names)} in {place} is taken for a class, like the folders beside it. If it is "
        "a split, name the splits with --train-dir and --val-dir, or move it elsewhere"
    ]


def mask_notes(place: Place, folders: ImageFolders, files: FileList) -> list[str]:
    """Remark on folders and files whose names say that they are masks of the other images."""
    notes = []
    masks = _mask_folders(folders)
    if masks:
        count = sum(folders[path] for path in masks)
        names = some_of(["/".join(path) for path in masks])
        notes.append(f"{place} has {count:,} files in {names}, which are read as images")
    named = _mask_files(files)
    if named:
        notes.append(
            f"{place} has {len(named):,} files that are named after another image, such as "
            f"{files.relative_path(named[0])}, and are read as images too"
        )
    return [f"{note}. {_MASK_REMEDY}" for note in notes]


def _mask_folders(folders: ImageFolders) -> list[tuple[str, ...]]:
    """Return those with a mask's name below their class, if that class has other images too.

    A class itself may be named "mask", unless the only other one is named "images".
    """
    tops = {path[0] for path in folders if path}
    if len(tops) == 2 and any(map(is_images_name, tops)) and any(map(is_mask_name, tops)):
        return [path for path in folders if path and is_mask_name(path[0])]
    names = set(filter(is_mask_name, {name for path in folders for name in path[1:]}))
    with_others = {path[:1] for path in folders if names.isdisjoint(path[1:])}
    return [path for path in folders if not names.isdisjoint(path[1:]) and path[:1] in with_others]


def _mask_files(files: FileList) -> list[int]:
    """Find each file such as 7_mask.png that lies beside a file such as 7.jpg."""
    everything = files.names.tobytes().lower()
    if not any(word.encode() in everything for word in _MASK_WORDS.split("|")):
        return []
    originals = {}
    for sample, (folder, stem) in enumerate(_stems(files)):
        match = _MASK_STEM.fullmatch(stem)
        if match:
            originals[sample] = folder, match[1] or match[2]
    present = set(originals.values()).intersection(_stems(files)) if originals else set()
    return [sample for sample, original in originals.items() if original in present]


def _stems(files: FileList) -> Iterator[tuple[int, str]]:
    """Yield each file's container, and its name without the extension."""
    stems = (name.rpartition(".")[0] for name in files.all_names())
    return zip(files.container.tolist(), stems, strict=True)


def plain_spelling(name: str) -> str:
    """Return a name without its letter case and its spaces, or the marks that stand for spaces."""
    return _SPACES.sub("", unicodedata.normalize("NFKC", name)).casefold()


def similar_names(classes: Iterable[str]) -> list[str]:
    """Remark on class names that differ only in letter case or spaces."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(plain_spelling(name), []).append(f'"{name}"')
    similar = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if not similar:
        return []
    return [
        f"some class names differ only in letter case or spaces: {some_of(similar)}. They are "
        "separate classes, unless you spell them alike"
    ]

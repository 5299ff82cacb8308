"""Whether data is labelled by a table, and which files may be that table. It reads only names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ringdance.data.files.file_names import is_hidden
from ringdance.data.files.listing import holds_images, readable_subfolders
from ringdance.data.files.split_names import Role, is_part_name, plain_role, split_name
from ringdance.data.files.zips import Place, ZipPath, as_place
from ringdance.utils import UserError, printable

# Files with these endings are tables or nothing. Those with the others may be any text.
_TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls", ".ods")
_TEXT_ENDINGS = (".txt", ".lst", ".list", ".json")
# --val-labels and the folders' reader know these, and their layouts keep their meaning.
_IMAGENET_TABLES = ("loc_val_solution.csv", "val_annotations.txt")
_FOLDER_OF_TABLES = re.compile(r"(?i)(annotation|label|meta|metadata|split|list|table|csv)s?")
_STORAGE_WORD = re.compile(r"(jpe?g|png)?(image|img|picture|pic|photo|frame)s?|jpe?g|png|tiff?")
_STORAGE_NAME = re.compile(r"(mask|thumbnail|thumb|segmentation|annotation|file)s?|data|raw|extra")
_NO_MEANING = re.compile(r"part|set|data|masks?")
_IMAGES_NAME = re.compile(r"(?i)(jpe?g|png)?_?(image|img)s?")
_HELD_OUT = (Role.VAL, Role.EVAL, Role.TEST)
_MOST_LEVELS = 4
_FOLDERS_TRIED = 12
# Any more are a text beside each image, as captions and YOLO's boxes are.
_MOST_TEXTS = 24


def is_table_name(name: str) -> bool:
    """Whether a file of this name may be a table."""
    return name.lower().endswith((*_TABLE_ENDINGS, *_TEXT_ENDINGS)) and not is_hidden(name)


def is_surely_table(place: Place) -> bool:
    """Whether its name leaves no doubt, as that of README.txt does."""
    return place.name.lower().endswith(_TABLE_ENDINGS)


def is_imagenet_table(place: Place) -> bool:
    return place.name.lower() in _IMAGENET_TABLES


def holds_tables_only(folder: Place) -> bool:
    """Whether it is a folder such as annotations/, which lies beside the images."""
    return bool(_FOLDER_OF_TABLES.fullmatch(folder.name)) and not has_images(folder)


def locate(typed: Path, folders: list[Place], flag: str = "--labels") -> Place:
    """Find the table that a flag names: as typed, or else in one of `folders` or its wrappers."""
    places = [as_place(typed)]
    if not places[0].exists() and not typed.is_absolute():
        places = [inner / typed for folder in folders for inner in _wrappers(folder)]
    found = next((place for place in places if place.exists()), None)
    if found is None or found.is_dir():
        there = [printable(table.name) for folder in folders for table in tables_in(folder)]
        remedy = f"Name one of {', '.join(there)}." if there else "Correct the path."
        cause = "does not exist" if found is None else "is a folder or a zip, not a table"
        raise UserError(f"{flag} {printable(str(typed))} {cause}.\n{remedy}")
    return found


def tables_in(top: Place) -> list[Place]:
    """List the possible tables in a folder, its wrappers, and its folders of splits or images."""
    found: list[Place] = []
    level = [top]
    for _ in range(_MOST_LEVELS):
        below = []
        for folder in level:
            tables, folders = _entries(folder)
            found += tables
            below += [inner for inner in folders if len(folders) == 1 or _may_hold_tables(inner)]
        level = below[:_MOST_TEXTS]
    return found


def is_class_tree(folder: Place) -> bool:
    """Whether the folders in it, or in its training split, are named as classes."""
    for _ in range(2 * _MOST_LEVELS):
        folders: list[Place] = []
        meanings = set()
        for inner in filter(has_images, readable_subfolders(folder)):
            folders.append(inner)
            meanings.add(_meaning(inner.name))
            if len(folders) > _FOLDERS_TRIED and len(meanings - {""}) > 1:
                return True
        if not folders:
            return False
        training = [inner for inner in folders if _role(inner) == Role.TRAIN]
        # Beside train/ and val/ may lie other folders, but among bus/ and car/, train/ is a class.
        has_splits = training and any(plain_role(inner.name) in _HELD_OUT for inner in folders)
        images = [inner for inner in folders if _IMAGES_NAME.fullmatch(inner.name)]
        if len(folders) > 1 and not has_splits and not images:
            are_all_storage = all(_is_storage(inner.name) for inner in folders)
            if not are_all_storage or len(meanings - {""}) > 1:
                return True
        folder = [*training, *images, *folders][0]
    return False


def has_images(folder: Place, levels: int = _MOST_LEVELS) -> bool:
    """A quick look, which follows only the first few folders of each level."""
    if holds_images(folder):
        return True
    below = readable_subfolders(folder)[:_FOLDERS_TRIED] if levels else []
    return any(has_images(inner, levels - 1) for inner in below)


def _wrappers(folder: Place) -> Iterator[Place]:
    for _ in range(_MOST_LEVELS):
        yield folder
        below = readable_subfolders(folder)
        if len(below) != 1:
            return
        folder = below[0]


def _entries(folder: Place) -> tuple[list[Place], list[Place]]:
    names = folder.folder.files if isinstance(folder, ZipPath) else os.listdir(folder)
    files = [folder / name for name in sorted(filter(is_table_name, names))]
    if len(files) > _MOST_TEXTS:
        files = list(filter(is_surely_table, files))[:_MOST_TEXTS]
    return [file for file in files if file.is_file()], readable_subfolders(folder)


def _may_hold_tables(folder: Place) -> bool:
    return _is_storage(folder.name) or bool(_FOLDER_OF_TABLES.fullmatch(folder.name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _is_storage(name: str) -> bool:
    """Whether the name says how images are stored, and not what they show."""
    if split_name(name) or is_part_name(name) or _STORAGE_NAME.fullmatch(name.lower()):
        return True
    return any(map(_STORAGE_WORD.fullmatch, _words(name)))


def _meaning(name: str) -> str:
    """What is left of a name without the words for storage: "cat" of cat_images."""
    if not _is_storage(name):
        return name
    if is_part_name(name) or _STORAGE_NAME.fullmatch(name.lower()):
        return ""
    split = split_name(name)
    words = _words(split.rest if split else name)
    words = [word for word in words if not _STORAGE_WORD.fullmatch(word)]
    return " ".join(word for word in words if not _NO_MEANING.fullmatch(word))


def _role(folder: Place) -> Role | None:
    split = split_name(folder.name)
    return split.role if split else None

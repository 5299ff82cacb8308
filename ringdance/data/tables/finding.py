"""Whether data is labelled by a table, and which files may be that table. It reads only names."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ringdance.data.files.file_names import is_hidden
from ringdance.data.files.listing import holds_images
from ringdance.data.files.split_names import Role, is_part_name, plain_role, split_name
from ringdance.data.files.zips import Place, ZipPath, as_place
from ringdance.disk.walking import is_folder
from ringdance.utils import UserError, printable, some_of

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
_IN_TABLES_NAME = re.compile(r"(?i)label|\.(?!txt$|json$)\w+$|^(train|val|valid|test)\.")
_ENTRIES_TRIED = 20_000
_USUAL_TABLES = ("_classes.csv", "metadata.csv", "metadata.jsonl", "labels.csv")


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
        tables = [table for folder in folders for table in tables_in(folder)]
        namesakes = [table for table in tables if table.name == str(typed)]
        if len(namesakes) == 1:
            return namesakes[0]
        there = [printable(str(table)) for table in tables]
        remedy = f"Name one of {some_of(there)}." if there else "Correct the path."
        cause = "does not exist" if found is None else "is a folder or a zip, not a table"
        raise UserError(f"{flag} {printable(str(typed))} {cause}.\n{remedy}")
    return found


def tables_in(top: Place) -> list[Place]:
    """List the possible tables in a folder, its wrappers, and its folders of splits or images."""
    found: list[Place] = []
    level = [top]
    for _ in range(_MOST_LEVELS):
        has_table = any(map(is_surely_table, found))
        below: list[Place] = []
        for folder in level:
            names, inner_names = _scan(folder, is_whole=not has_table)
            tables = _tables(folder, names)
            found += tables
            is_wrapper = len(inner_names) == 1 and not any(map(is_surely_table, tables))
            if len(inner_names) < _ENTRIES_TRIED:
                wanted = [name for name in inner_names if is_wrapper or _may_hold_tables(name)]
                below += _readable(folder, wanted)
        level = below[:_MOST_TEXTS]
    return found


def is_class_tree(folder: Place) -> bool:
    """Whether the folders in it, or in its training split, are named as classes."""
    for _ in range(2 * _MOST_LEVELS):
        folders: list[Place] = []
        meanings = set()
        for inner in filter(has_images, _first_subfolders(folder)):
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
    below = itertools.islice(_first_subfolders(folder), _FOLDERS_TRIED if levels else 0)
    return any(has_images(inner, levels - 1) for inner in below)


def _wrappers(folder: Place) -> Iterator[Place]:
    for _ in range(_MOST_LEVELS):
        yield folder
        below = list(itertools.islice(_first_subfolders(folder), 2))
        if len(below) != 1:
            return
        folder = below[0]


def _scan(folder: Place, is_whole: bool = False) -> tuple[list[str], list[str]]:
    """Return the names of tables and of folders. Unless it `is_whole`, a vast folder is sampled."""
    if isinstance(folder, ZipPath):
        tables, folders = set(filter(is_table_name, folder.folder.files)), folder.folder.subfolders
    else:
        tables, folders = set(), []
        with os.scandir(folder) as entries:
            for entry in itertools.islice(entries, None if is_whole else _ENTRIES_TRIED):
                if is_folder(entry):
                    folders.append(entry.name)
                elif is_table_name(entry.name):
                    tables.add(entry.name)
            if next(entries, None):
                tables.update(_USUAL_TABLES)
    return list(tables), [name for name in folders if not is_hidden(name)]


def _tables(folder: Place, names: list[str]) -> list[Place]:
    if len(names) > _MOST_TEXTS:
        names = [name for name in names if _IN_TABLES_NAME.search(name)]
    files = (folder / name for name in sorted(names))
    return list(itertools.islice((file for file in files if file.is_file()), _MOST_TEXTS))


def _first_subfolders(folder: Place) -> Iterator[Place]:
    yield from _readable(folder, _scan(folder)[1])


def _readable(folder: Place, names: list[str]) -> Iterator[Place]:
    for inner in (folder / name for name in sorted(names) if not is_hidden(name)):
        if isinstance(inner, ZipPath) or os.access(inner, os.R_OK):
            yield inner


def _may_hold_tables(name: str) -> bool:
    return _is_storage(name) or bool(_FOLDER_OF_TABLES.fullmatch(name))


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

"""Notes on the folders, archives, tables and other files of a tree that a run does not read."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ringdance.data.files.file_names import extension_of, is_hidden, is_image_name
from ringdance.data.files.listing import file_names_in, folder_levels, subfolders
from ringdance.data.files.unread import heading_of
from ringdance.data.files.zips import Place, ZipPath, real_place
from ringdance.data.pixels.kinds import describe_skipped, kind_by_extension
from ringdance.utils import printable, some_of

_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".parquet"}
# These may be tables, but there may also be one beside each image.
_TABLES_OR_SIDE_FILES = {".txt", ".json", ".mat"}
_ABOUT_THE_DATA = ("readme", "license", "licence", "citation")
_MOST_NAMED = 20
_SEARCH_DEPTH = 4
_MOST_FOLDERS_SEARCHED = 50


def beside_notes(searched: Sequence[Place], used: Iterable[Place]) -> list[str]:
    """Name what lies in the folders `searched`, and neither is nor leads to one of those `used`."""
    paths = [f"{real_place(place)}/" for place in (*used, *searched)]

    def is_unused(entry: Place) -> bool:
        start = f"{real_place(entry)}/"
        return not any(path.startswith(start) for path in paths)

    folders, files, notes = list[Place](), list[Place](), []
    for top in searched:
        folders += filter(is_unused, subfolders(top))
        names = sorted(name for name in file_names_in(top) if not is_hidden(name))
        files += filter(is_unused, (top / name for name in names if _is_worth_naming(name)))
        images = sum(map(is_image_name, names))
        if images:
            notes.append(f"{top} has {images:,} image(s) outside the splits, which are left out")
    if folders:
        notes.append(
            f"folders that are passed over: {_names(folders)}. To use one, name it with "
            "--train-dir, --val-dir or --test-dir"
        )
    return [*notes, *_file_notes(files)]


def unread_notes(place: Place, ignored: Mapping[str, int], used: Iterable[Place] = ()) -> list[str]:
    """Tell of the files in and below `place` that are no images, which `ignored` counts.

    Tables and archives are named, unless they are `used`.
    """
    notes = []
    if isinstance(place, ZipPath) and place.index.has_dos_names:
        notes.append(
            f"the names in {place.archive} are not in UTF-8, and are read as code page 437. If "
            "they look wrong, unpack it on a system that has its language"
        )
    if not ignored:
        return notes
    kinds = printable(describe_skipped(ignored))
    notes.append(f"{place} has files that are not read as images: {kinds}")
    few = {kind for kind in _TABLES_OR_SIDE_FILES if ignored.get(kind, 0) <= _MOST_NAMED}
    counts = {kind: ignored[kind] for kind in ignored if kind in _ARCHIVES | _TABLES | few}
    found = itertools.islice(_files_of_kinds(place, set(counts)), sum(counts.values()))
    real = set(map(real_place, used))
    files = [file for file in found if _is_worth_naming(file.name) and real_place(file) not in real]
    return [*notes, *_file_notes(files)]


def unread_pictures(ignored: Mapping[str, int]) -> str:
    """Return a sentence on the pictures among `ignored`, with a leading space; or nothing."""
    pictures = {kind: count for kind, count in ignored.items() if kind_by_extension(kind)}
    if not pictures:
        return ""
    return f" These files in it are not read: {printable(describe_skipped(pictures))}."


def why_no_images(place: Place) -> str:
    """Return sentences on what a folder without images holds instead, each after a space."""
    extensions, archives = Counter[str](), list[Place]()
    for folder in _first_folders(place):
        names = sorted(name for name in file_names_in(folder) if not is_hidden(name))
        extensions.update(heading_of(folder, name) for name in names)
        archives += [folder / name for name in names if extension_of(name) in _ARCHIVES]
    told = unread_pictures(extensions)
    if archives:
        told += f" It holds archives: {printable(_names(archives))}."
        if isinstance(place, ZipPath):
            told += " An archive inside a zip archive is not read, so unpack the outer one."
    return told


def _first_folders(place: Place) -> Iterator[Place]:
    """Yield the folders nearest to the top, where tables and archives usually lie."""
    folders = itertools.chain.from_iterable(folder_levels(place, _SEARCH_DEPTH))
    return itertools.islice(folders, _MOST_FOLDERS_SEARCHED)


def _files_of_kinds(place: Place, extensions: set[str]) -> Iterator[Place]:
    for folder in _first_folders(place):
        names = (name for name in file_names_in(folder) if extension_of(name) in extensions)
        yield from (folder / name for name in sorted(names) if not is_hidden(name))


def _is_worth_naming(name: str) -> bool:
    is_of_kind = extension_of(name) in _ARCHIVES | _TABLES | _TABLES_OR_SIDE_FILES
    return is_of_kind and not name.lower().startswith(_ABOUT_THE_DATA)


def _file_notes(files: list[Place]) -> list[str]:
    archives = [file for file in files if extension_of(file.name) in _ARCHIVES]
    tables = [file for file in files if extension_of(file.name) not in _ARCHIVES]
    notes = []
    if archives:
        notes.append(f"archives that are passed over: {_names(archives)}")
    if tables:
        notes.append(
            f"tables that are passed over: {_names(tables)}. The folders give the classes, "
            "unless you name a table with --labels"
        )
    return notes


def _names(places: Sequence[Place]) -> str:
    """List the places, each by its whole path or, beside the one before it, by its name."""
    names = [str(places[0])]
    for before, place in itertools.pairwise(places):
        names.append(place.name if place.parent == before.parent else str(place))
    return some_of(names, _MOST_NAMED)

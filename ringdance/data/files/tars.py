"""ImageNet's original tar files, listed so that their images can be read in place."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ringdance.data.files.file_list import FileList
from ringdance.data.files.file_names import is_hidden, listed_extensions, listing_variant
from ringdance.data.files.list_cache import Listing, cached
from ringdance.disk.archives import DamagedArchive, list_plain_tar
from ringdance.disk.paths import real_path
from ringdance.disk.reading import open_file
from ringdance.utils import UserError, say

_INNER_TARS_BETWEEN_LINES = 100


def list_tar(path: Path, reading_version: int = 2) -> Listing:
    """The images in the order of their paths. An inner <name>.tar counts as a folder.

    The facts are the folders' names, by label. "" stands for no folder.
    """
    extensions = listed_extensions(reading_version)
    variant = listing_variant(reading_version)
    return cached(path, lambda: _list(real_path(path), extensions), variant)


def _list(path: Path, extensions: tuple[str, ...]) -> Listing:
    with open_file(path) as file:
        try:
            entries = sorted(_entries(file, None, extensions))
        except DamagedArchive as error:
            raise UserError(
                f"{path} is not a whole, uncompressed tar file ({error}).\n"
                "Fetch it again, or unpack it and name the folder."
            ) from error
    folders, names, offsets, lengths = zip(*entries, strict=True) if entries else ((),) * 4
    numbers = {folder: number for number, folder in enumerate(sorted(set(folders)))}
    labels = [numbers[folder] for folder in folders]
    extents = list(zip(offsets, lengths, strict=True))
    files = FileList.of(str(path.parent), [path.name], [0] * len(names), names, labels, extents)
    return Listing(files, list(numbers))


def _entries(
    file: IO[bytes], folder: str | None, extensions: tuple[str, ...]
) -> Iterator[tuple[str, str, int, int]]:
    """Folder, name, offset and length, from the tar that begins at the position of `file`."""
    inner_tars = []
    for member in list_plain_tar(file, file.name):
        path = PurePosixPath(member.name)
        if not member.isfile() or any(map(is_hidden, path.parts)):
            continue
        if path.name.lower().endswith(extensions):
            yield folder or path.parent.name, path.name, member.offset_data, member.size
        elif path.suffix == ".tar" and folder is None:
            inner_tars.append((path.stem, member.offset_data))
    for number, (name, offset) in enumerate(inner_tars, 1):
        file.seek(offset)
        yield from _entries(file, name, extensions)
        if number % _INNER_TARS_BETWEEN_LINES == 0:
            say(f"listing {file.name}: {number} of {len(inner_tars)} classes")

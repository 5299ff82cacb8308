"""The symbolic links among listed images, through which data reaches beyond its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from ringdance.data.files.file_list import FileList
from ringdance.data.files.listing import is_hidden


def is_in_folders(files: FileList) -> bool:
    """Whether each image is a file of its own, rather than a part of an archive or parquet file."""
    return files.extents is None and bool(files.containers)


def linked_folders(files: FileList) -> list[Path]:
    """List the folders of `files` that are links. This is quick, since no folder is read."""
    folders = (Path(files.root, container) for container in files.containers)
    return [folder for folder in folders if folder.is_symlink()]


def all_links(files: FileList) -> Iterator[Path]:
    """Yield each link in the folders of `files`, whether to a file, to a folder or to nothing."""
    for container in files.containers:
        with os.scandir(Path(files.root, container)) as entries:
            for entry in entries:
                if entry.is_symlink() and not is_hidden(entry.name):
                    yield Path(entry.path)

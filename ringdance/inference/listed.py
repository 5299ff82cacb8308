"""The image files that a user names for `predict`."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ringdance.data.files.file_list import FileList, Location
from ringdance.data.files.listing import list_images
from ringdance.disk.reading import cannot_read
from ringdance.utils import UserError, printable, some_of


class Pictures:
    """Files, and the images in and below folders, in that order. Each costs its name."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        names = [os.fspath(path) for path in paths]
        absent = [name for name in names if not os.path.lexists(name)]
        if absent:
            raise UserError(f"{printable(some_of(absent))} does not exist.\nCorrect the path.")
        self._parts = [_listed(name) if os.path.isdir(name) else name for name in names]

    def __len__(self) -> int:
        return sum(1 if isinstance(part, str) else len(part) for part in self._parts)

    def __iter__(self) -> Iterator[str]:
        for part in self._parts:
            if isinstance(part, str):
                yield part
            else:
                yield from (part.location(sample).path for sample in range(len(part)))

    def located(self) -> Iterator[tuple[str, Location]]:
        """Yield each image's name, and where its bytes are."""
        return ((name, Location(name)) for name in self)


def _listed(folder: str) -> FileList:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The labels may be going to stdout.
            return replace(list_images(Path(folder)).files, root=folder)
    except OSError as error:
        raise cannot_read(error, folder, "Check its permissions.") from error

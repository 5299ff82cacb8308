"""The image files that a user names for `predict`."""

import contextlib
import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ringdance.data.files.file_list import FileList, Location
from ringdance.data.files.listing import list_images
from ringdance.data.files.zips import Place, ZipPath, as_place
from ringdance.data.pixel_survey import misfit_notes
from ringdance.data.pixels.decoding import READING_VERSION, Decoding
from ringdance.data.pixels.kinds import describe_skipped
from ringdance.disk.reading import cannot_read
from ringdance.utils import UserError, printable, some_of, warn

_MOST_SURVEYED = 64


class Pictures:
    """Files, and the images in and below folders and zips, in that order. Each costs its name.

    `skipped` counts the other files in those folders by their extension. Which files are images
    depends on the run's `reading_version`.
    """

    def __init__(
        self, paths: Iterable[str | os.PathLike[str]], reading_version: int = READING_VERSION
    ) -> None:
        self.skipped = Counter[str]()
        self._names = [os.fspath(path) for path in paths]
        self._parts: list[Location | FileList] = []
        places = list(map(_place, self._names))
        absent = [name for name, at in zip(self._names, places, strict=True) if not _exists(at)]
        if absent:
            raise UserError(f"{printable(some_of(absent))} does not exist.\nCorrect the path.")
        for name, place in zip(self._names, places, strict=True):
            with _reading(name):
                self._add(name, place, reading_version)

    def _add(self, name: str, place: Place, reading_version: int) -> None:
        if isinstance(place, ZipPath) and place.is_file():
            zipped = place.member
            archive = str(place.archive)
            self._parts.append(Location(archive, place.inner, zipped.offset, zipped.size, zipped))
        elif isinstance(place, ZipPath) or os.path.isdir(name):
            with contextlib.redirect_stdout(sys.stderr):  # The labels may be going to stdout.
                listing = list_images(place, reading_version)
            self.skipped.update(listing.facts)
            # A listing has the real path, and the rows are to have the one that was typed.
            if isinstance(place, ZipPath):
                files = replace(listing.files, root=str(place), archive=str(place.archive))
            else:
                files = replace(listing.files, root=name)
            self._parts.append(files)
        else:
            self._parts.append(Location(name))

    def __len__(self) -> int:
        return sum(1 if isinstance(part, Location) else len(part) for part in self._parts)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.located())

    def located(self) -> Iterator[tuple[str, Location]]:
        """Yield each image's name, and where its bytes are."""
        for part in self._parts:
            if isinstance(part, Location):
                yield str(part), part
            else:
                yield from ((str(at), at) for at in map(part.location, range(len(part))))

    def require_some(self) -> None:
        """Raise `UserError` if there is no image, with the kinds of file that there are."""
        if len(self):
            return
        cause = f"{some_of(self._names)} {'holds' if len(self._names) == 1 else 'hold'} no images"
        if self.skipped:
            cause += f" that can be read, only {describe_skipped(self.skipped)}"
        raise UserError(f"{printable(cause)}.\nName image files, folders or zips.")

    def warn_of_misfits(self, decoding: Decoding) -> None:
        """Warn of the skipped files, and of pixel values that the run's `decoding` would spoil."""
        count = self.skipped.total()
        if count:
            files = f"{count:,} files that are not read as images"
            if count == 1:
                files = "1 file that is not read as an image"
            warn(printable(f"skipped {files}: {describe_skipped(self.skipped)}."))
        for note in misfit_notes(self._spread(), decoding):
            warn(printable(note))

    def _spread(self) -> list[Location]:
        """Some files from all over the list. A pipe is left out, as it can be read only once."""
        stride = max(1, math.ceil(len(self) / _MOST_SURVEYED))
        samples = (
            (part, sample)
            for part in self._parts
            for sample in range(1 if isinstance(part, Location) else len(part))
        )
        chosen = [
            part if isinstance(part, Location) else part.location(sample)
            for part, sample in itertools.islice(samples, 0, None, stride)
        ]
        return [location for location in chosen if os.path.isfile(location.path)]


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_read(error, name, "Check its permissions.") from error


def _place(name: str) -> Place:
    with _reading(name):
        return as_place(Path(name))


def _exists(place: Place) -> bool:
    """A dangling link counts, so that it is named among the unreadable files."""
    return place.exists() if isinstance(place, ZipPath) else os.path.lexists(place)

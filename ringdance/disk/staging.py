"""Replacing several files of a folder at once, so that a reader finds all old or all new ones.

A rename replaces only one name. So for a moment each name becomes a symbolic link through a
single link, `current`, and one rename turns that from the old files to the new ones:

    folder/last.pt -> HIDDEN/current/last.pt        HIDDEN/current -> old, then new

Then the files take the place of their links. Wherever a kill falls, every name leads to the same
side, for any program that reads it. The next writer clears the links away.
"""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from ringdance.utils import sync_folder

# What file systems without links answer, such as exFAT, some SMB shares and mounted buckets.
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EXDEV)

# A folder of this name is deleted, so it must be one that no user has.
DEFAULT_NAME = ".ringdance-staging"


class Staging:
    """A hidden place in `folder`, where the next version of its files is written below `new`.

    The caller holds a lock that keeps other writers out. All methods may raise OSError.
    """

    def __init__(self, folder: Path, name: str = DEFAULT_NAME) -> None:
        self.folder, self.path = folder, folder / name
        self.new = self.path / "new"
        self._old, self._current = self.path / "old", self.path / "current"

    def begin(self, keep_unpublished: bool = False) -> Path:
        """Clear up after a killed writer, and return `new`.

        With `keep_unpublished`, what that writer had put there stays, to be continued.
        """
        if keep_unpublished:
            self.recover()
        else:
            self.discard()
        self.new.mkdir(parents=True, exist_ok=True)
        return self.new

    def publish(self, obsolete: Iterable[Path] = ()) -> None:
        """Move all files below `new` into the folder, and remove its `obsolete` files, at once.

        The files must have been synced, as `atomic_write` does.
        """
        names = sorted({*_files_below(self.new), *(f.relative_to(self.folder) for f in obsolete)})
        try:
            if self._link_old_files(names):
                self._switch(names)
            else:
                self._move_one_by_one(names)
        except BaseException:
            with contextlib.suppress(OSError):
                self.recover()
            raise
        self.discard()

    def recover(self) -> None:
        """Put real files back in place of links: the new ones after the switch, else the old."""
        if not self.path.is_dir():
            return
        is_switched = self._current.is_symlink() and os.readlink(self._current) == "new"
        side = self.new if is_switched else self._old
        for name in sorted({*_files_below(self._old), *_files_below(self.new)}):
            place = self.folder / name
            if not (place.is_symlink() and os.readlink(place) == self._link_text(name)):
                continue
            if os.path.lexists(side / name):
                (side / name).replace(place)
            else:
                place.unlink()
        sync_folder(self.folder)
        self._current.unlink(missing_ok=True)
        _remove_tree(self._old)

    def discard(self) -> None:
        """Remove the hidden place, with all in it that was not published."""
        self.recover()
        _remove_tree(self.path)

    def _link_old_files(self, names: list[Path]) -> bool:
        """Give each old file a second name below `old`. False if the file system has no links."""
        if sys.platform == "win32":  # Its links need a privilege, and cannot be renamed over.
            return False
        self._old.mkdir()
        try:
            self._current.symlink_to("old")
            for name in names:
                place, kept = self.folder / name, self._old / name
                kept.parent.mkdir(parents=True, exist_ok=True)
                if place.is_symlink():  # A user's own link, which may be relative.
                    kept.symlink_to(os.path.realpath(place))
                elif place.is_dir():
                    raise IsADirectoryError(errno.EISDIR, f"{place} is a folder")
                elif place.exists():
                    kept.hardlink_to(place)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return False
        for folder in {self.path, *((self._old / name).parent for name in names)}:
            sync_folder(folder)
        return True

    def _switch(self, names: list[Path]) -> None:
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._replace_by_link(self.folder / name, self._link_text(name))
        sync_folder(self.folder)
        self._replace_by_link(self._current, "new")
        sync_folder(self.path)

    def _replace_by_link(self, place: Path, text: str) -> None:
        link = self.path / "link"
        link.unlink(missing_ok=True)
        link.symlink_to(text)
        link.replace(place)

    def _link_text(self, name: Path) -> str:
        # From the real folder, since a subfolder such as tensorboard/ may be a link itself.
        current = Path(os.path.realpath(self.path), self._current.name)
        return os.path.relpath(current / name, os.path.realpath((self.folder / name).parent))

    def _move_one_by_one(self, names: list[Path]) -> None:
        """A kill among these renames leaves old and new files mixed, though each one is whole."""
        removed = [name for name in names if not (self.new / name).exists()]
        for name in _files_below(self.new):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.new / name).replace(self.folder / name)
        for name in removed:
            (self.folder / name).unlink(missing_ok=True)


def _files_below(folder: Path) -> Iterator[Path]:
    """Relative to `folder`. Links count as files."""
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() or not path.is_dir():
            yield path.relative_to(folder)


def _remove_tree(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)

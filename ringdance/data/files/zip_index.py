"""A zip archive's table of contents, as the folders and files that unpacking it would give."""

import bisect
import functools
import os
import stat
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringdance.disk.archives import DamagedArchive, check_unpacked_size, reading_archive
from ringdance.disk.reading import open_file
from ringdance.disk.zip_members import ENCRYPTED, LINK, Member
from ringdance.utils import UserError, decode_text, printable

_IS_ENCRYPTED, _HAS_UTF8_NAME = 0x1, 0x800
_NO_FOLDER_NAMES = ("", ".", "..")


@dataclass
class ZipFolder:
    """The names in one folder. `files` are sorted, and `rows` are theirs in `ZipIndex.members`."""

    subfolders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    rows: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))


@dataclass(frozen=True)
class ZipIndex:
    """`folders` are keyed by their path, "" being the top. `members` has a `Member` in each row.

    With `has_dos_names`, the names are not UTF-8, and were read in the format's own code page.
    """

    folders: dict[str, ZipFolder]
    members: NDArray[np.int64]
    has_dos_names: bool

    def member(self, path: str) -> Member | None:
        """Return the file at `path`, if there is one."""
        parent, _, name = path.rpartition("/")
        folder = self.folders.get(parent)
        if folder is None:
            return None
        position = bisect.bisect_left(folder.files, name)
        if folder.files[position : position + 1] != [name]:
            return None
        return Member(*self.members[folder.rows[position]].tolist())


def read_index(path: Path) -> ZipIndex:
    """Raises OSError if the file is unreadable or over a limit, and `UserError` if it is no zip."""
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
    return _read_index(path, identity)


# Each split may be named by a path into the same archive, or be an archive of its own.
@functools.lru_cache(maxsize=3)
def _read_index(path: Path, identity: tuple[int, ...]) -> ZipIndex:
    with open_file(path) as file:
        file_bytes = os.fstat(file.fileno()).st_size
        try:
            with reading_archive(path), zipfile.ZipFile(file) as archive:
                infos = archive.infolist()
                rows = (_row(info, file_bytes) for info in infos)
                members = np.fromiter(rows, (np.int64, len(Member._fields)), len(infos))
                names, has_dos_names = _names(infos)
        except DamagedArchive as error:
            file.seek(0)
            raise _not_a_zip(path, file.read(200), str(error)) from error
    check_unpacked_size(sum(info.file_size for info in infos), file_bytes, path)
    del archive, infos
    return ZipIndex(_folders(names), members, has_dos_names)


def _not_a_zip(path: Path, start: bytes, cause: str) -> UserError:
    remedy = "Fetch or copy it again."
    if not start:
        cause = "it is empty"
    elif start.lstrip().startswith(b"<"):
        cause = "it is a web page"
    elif start.startswith(b"version https://git-lfs"):
        cause, remedy = "it is a pointer of Git LFS", "Run `git lfs pull`."
    elif path.with_suffix(".z01").exists():
        cause = "it is the last of several parts"
        remedy = "Join the parts with `zip -s 0`, or unpack them and name the folder."
    elif start.startswith(b"PK") and "not a zip" in cause:
        cause = "its end is missing, as after an unfinished download"
    elif not start.startswith(b"PK"):
        remedy += " If it is another kind of archive, unpack it and name the folder."
    return UserError(f"{printable(str(path))} is not a whole zip archive ({cause}).\n{remedy}")


def _row(info: zipfile.ZipInfo, file_bytes: int) -> tuple[int, ...]:
    """Return the fields of a `Member`."""
    if not 0 <= info.header_offset <= file_bytes - info.compress_size:
        raise DamagedArchive("a member lies outside the file")
    method = info.compress_type
    if info.flag_bits & _IS_ENCRYPTED:
        method = ENCRYPTED
    elif stat.S_ISLNK(info.external_attr >> 16):
        method = LINK
    return info.header_offset, info.file_size, info.compress_size, method, info.CRC


def _names(infos: list[zipfile.ZipInfo]) -> tuple[list[str], bool]:
    """Return the members' paths, and whether some are in the code page of DOS."""
    names = [info.filename for info in infos]
    # zipfile reads these as cp437, but macOS and Linux write UTF-8 without setting the flag.
    unflagged = [
        row
        for row, info in enumerate(infos)
        if not (info.filename.isascii() or info.flag_bits & _HAS_UTF8_NAME)
        and info.filename == info.orig_filename
    ]
    if not unflagged:
        return names, False
    as_dos = "\0".join(names[row] for row in unflagged)
    decoded = decode_text(as_dos.encode("cp437"), ["cp437"])
    for row, name in zip(unflagged, decoded.split("\0"), strict=True):
        names[row] = name
    return names, decoded == as_dos


def _folders(paths: list[str]) -> dict[str, ZipFolder]:
    """Sort the members into folders, which need no member of their own."""
    rows_by_folder: dict[str, dict[str, int]] = {}
    for row, path in enumerate(paths):
        # Some programs on Windows write backslashes.
        parent, _, name = path.replace("\\", "/").rpartition("/")
        rows = rows_by_folder.setdefault(parent, {})
        if name not in _NO_FOLDER_NAMES:
            rows[name] = row  # Of two members with one name, unpacking leaves the later.
    folders = {"": ZipFolder()}
    for parent, rows in rows_by_folder.items():
        folder = _add_folder(folders, parent)
        rows.update(zip(folder.files, folder.rows.tolist(), strict=True))  # As "./a" beside "a".
        folder.files = sorted(rows)
        folder.rows = np.fromiter(map(rows.__getitem__, folder.files), np.int64, len(rows))
    return folders


def _add_folder(folders: dict[str, ZipFolder], path: str) -> ZipFolder:
    """Return the folder at `path`, which is added with those above it if it is new."""
    parent = ""
    for name in path.split("/"):
        if name in _NO_FOLDER_NAMES:
            continue
        inner = f"{parent}/{name}" if parent else name
        if inner not in folders:
            folders[inner] = ZipFolder()
            folders[parent].subfolders.append(name)
        parent = inner
    return folders[parent]

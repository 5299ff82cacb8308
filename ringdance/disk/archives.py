"""Reading tar and zip archives within limits. Nothing is unpacked onto the disk."""

import contextlib
import errno
import functools
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ringdance.disk import limits
from ringdance.disk.limits import Limit, Refused
from ringdance.disk.reading import FileName, open_file, read_stream, within_memory

Wanted = Callable[[str], bool]
"""Whether to read the member with this file name."""

# These hold the long name or the attributes of the next member, and tarfile reads them whole.
_HEADER_TYPES = (
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
)


class DamagedArchive(ValueError):
    """The file is no archive, or not a whole one. The message is the cause."""


class _CheckedHeader(tarfile.TarInfo):
    def _proc_member(self, tar: Any) -> Any:
        """tarfile's hook for subclasses. It runs before anything after the header is read."""
        if self.size < 0:  # tarfile would go backwards, and read the same members for ever.
            raise DamagedArchive("a member has a negative size")
        if self.type in _HEADER_TYPES and self.size > limits.TAR_HEADER.most:
            # Not `Refused`: tarfile takes any OSError to mean that the file is not gzip.
            raise DamagedArchive(limits.TAR_HEADER.exceeded("").strerror)
        return super()._proc_member(tar)  # type: ignore[misc]


@contextlib.contextmanager
def reading_archive(name: FileName) -> Iterator[None]:
    """Leaves two kinds of error: OSError for a file that cannot be read, and `DamagedArchive`."""
    try:
        with within_memory(name):
            yield
    except (Refused, DamagedArchive):
        raise
    except Exception as error:  # A damaged archive raises nearly any exception.
        # Decompressors raise OSError without a number, and a damaged offset gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedArchive(str(error).partition("\n")[0].rstrip(":")) from error


def check_unpacked_size(unpacked_bytes: int, file_bytes: int, name: FileName) -> None:
    """Refuse a file that unpacks to far more than any real data does."""
    if unpacked_bytes > limits.UNPACKED_FREELY_BYTES:
        limits.UNPACKING.check(unpacked_bytes // max(1, file_bytes), name)


def is_tar(path: Path) -> bool:
    """Whether it begins as a tar file, compressed or not. Raises OSError if it is unreadable."""
    with open_file(path) as file, contextlib.suppress(DamagedArchive), reading_archive(path):
        _open_tar(file).close()
        return True
    return False


def open_zip(file: IO[bytes], name: FileName) -> zipfile.ZipFile:
    """A zip archive whose table of contents is within the limits."""
    with reading_archive(name):
        archive = zipfile.ZipFile(file)
    members = archive.infolist()
    limits.ARCHIVE_MEMBERS.check(len(members), name)
    check_unpacked_size(sum(member.file_size for member in members), _size(file), name)
    return archive


def list_plain_tar(file: IO[bytes], name: FileName) -> Iterator[tarfile.TarInfo]:
    """The members of the uncompressed tar that begins at the position of `file`."""
    file_bytes = _size(file)
    with reading_archive(name), tarfile.TarFile(fileobj=file, tarinfo=_CheckedHeader) as tar:
        for member in _members(tar, name, limits.IMAGE_TAR_MEMBERS):
            if member.isfile() and member.offset_data + member.size > file_bytes:
                raise DamagedArchive("unexpected end of data")
            yield member
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops in silence.
            raise DamagedArchive(f"it breaks off at byte {tar.offset:,}")


def read_members(path: Path, wanted: Wanted, limit: Limit) -> dict[PurePosixPath, bytes]:
    """The `wanted` files of a tar or zip archive. One over `limit` is refused before it is read."""
    with open_file(path) as file, reading_archive(path):
        # A tar file comes first, because one whose last member is a zip file passes for a zip too.
        try:
            tar = _open_tar(file)
        except tarfile.ReadError:
            if not zipfile.is_zipfile(file):
                raise
            return _read_zip(file, path, wanted, limit)
        with tar:
            return _read_tar(tar, file, path, wanted, limit)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _open_tar(file: IO[bytes]) -> tarfile.TarFile:
    # Uncompressed first: left to itself, tarfile tries xz on a file of zeros right to its end.
    open_as = functools.partial(tarfile.open, fileobj=file, tarinfo=_CheckedHeader)
    file.seek(0)
    with contextlib.suppress(tarfile.ReadError):
        return open_as(mode="r:")
    # gzip would pass over these one byte at a time.
    file.seek(max(0, _size(file) - limits.MIB))
    if file.read() == bytes(limits.MIB):
        raise DamagedArchive("it ends in zeros, as an unfinished download does")
    file.seek(0)
    return open_as(mode="r:*")


def _members(tar: Any, name: FileName, most: Limit) -> Iterator[tarfile.TarInfo]:
    for count, member in enumerate(iter(tar.next, None), 1):
        most.check(count, name)
        tar.members.clear()  # tarfile keeps every header that it has read.
        yield member


def _read_tar(
    tar: tarfile.TarFile, file: IO[bytes], path: Path, wanted: Wanted, limit: Limit
) -> dict[PurePosixPath, bytes]:
    contents, file_bytes, unpacked_bytes = {}, _size(file), 0
    for member in _members(tar, path, limits.ARCHIVE_MEMBERS):
        name = PurePosixPath(member.name)
        is_wanted = member.isfile() and wanted(name.name)
        if is_wanted:
            limit.check(member.size, f"{name} in {path}")
        # Passing over a member unpacks it too. A sparse one is larger than its place in the tar.
        unpacked_bytes = max(unpacked_bytes, member.offset_data) + member.size
        check_unpacked_size(unpacked_bytes, file_bytes, path)
        stream = tar.extractfile(member) if is_wanted else None
        if stream:
            with within_memory(f"{name} in {path}"):
                contents[name] = stream.read()
    # A compressed stream's checksum is tested only at its very end.
    while tar.fileobj and tar.fileobj is not file and tar.fileobj.read(limits.MIB):
        check_unpacked_size(tar.fileobj.tell(), file_bytes, path)
    return contents


def _read_zip(
    file: IO[bytes], path: Path, wanted: Wanted, limit: Limit
) -> dict[PurePosixPath, bytes]:
    contents = {}
    with open_zip(file, path) as archive:
        for member in archive.infolist():
            name = PurePosixPath(member.filename)
            if wanted(name.name) and not member.is_dir():
                limit.check(member.file_size, f"{name} in {path}")
                with archive.open(member) as stream:
                    contents[name] = read_stream(stream, f"{name} in {path}", limit)
    return contents

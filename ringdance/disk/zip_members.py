"""Reading one member of a zip archive by its offset, without the archive's table of contents.

`zipfile` parses that table whenever it opens an archive, which takes seconds and hundreds of
megabytes for a million members. Loader workers use this module, so it imports no torch.
"""

import io
import struct
import zipfile
from collections.abc import Callable
from typing import NamedTuple

from ringdance.disk.archives import DamagedArchive, reading_archive
from ringdance.disk.limits import Refused, refused

ReadRange = Callable[[int, int], bytes]
"""From an offset and a length to those bytes of the archive."""

# These stand in for the method of a member that cannot be read for another cause.
ENCRYPTED, LINK = -1, -2
READABLE_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)

_METHOD_NAMES = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}
# The signature, and the lengths of the name and of the extra field, which the content follows.
_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
# Enough for nearly any header, so that one call to the file system fetches it with the content.
_USUAL_HEADER_BYTES = 512
_LARGEST_BLOCK_BYTES = 1_000_000  # bzip2 gives nothing before it has a whole block.


class Member(NamedTuple):
    """`offset` is that of the member's header, and `size` what it unpacks to."""

    offset: int
    size: int
    compressed_size: int
    method: int
    crc: int


def unreadable(name: str, method: int) -> Refused:
    """The error for the member `name`, whose method is none of `READABLE_METHODS`."""
    if method == ENCRYPTED:
        cause = "it is encrypted with a password"
    elif method == LINK:
        cause = "it is a symbolic link inside a zip archive"
    else:
        cause = f"it is compressed with {_METHOD_NAMES.get(method, f'method {method}')}"
        cause += ", which is not read"
    return refused(name, cause, "Unpack the archive, and name the folder.")


def read_member(read_range: ReadRange, member: Member, name: str) -> bytes:
    """Return a member's content, whose checksum is tested. Raises OSError, which names `name`."""
    # With a size, zipfile stops unpacking a member that is larger than it claims.
    return _unpack(read_range, member, name, member.size + 1)


def read_start(read_range: ReadRange, member: Member, name: str, length: int) -> bytes:
    """Return the first few bytes of a member, without reading all of it."""
    start = member._replace(compressed_size=min(member.compressed_size, _LARGEST_BLOCK_BYTES))
    return _unpack(read_range, start, name, length)


def _unpack(read_range: ReadRange, member: Member, name: str, length: int) -> bytes:
    if member.method not in READABLE_METHODS:
        raise unreadable(name, member.method)
    info = zipfile.ZipInfo(name)
    info.file_size, info.compress_size = member.size, member.compressed_size
    info.compress_type, info.CRC = member.method, member.crc
    try:
        with reading_archive(name):
            return zipfile.ZipExtFile(_compressed(read_range, member), "r", info).read(length)
    except DamagedArchive as error:
        cause = "its checksum is wrong" if "CRC" in str(error) else str(error) or "it is cut short"
        remedy = "Fetch or copy the archive again."
        raise refused(name, f"the zip archive is damaged there ({cause})", remedy) from error


def _compressed(read_range: ReadRange, member: Member) -> io.BytesIO:
    """Return a stream that is at the first of the member's bytes, as the archive holds them."""
    block = read_range(member.offset, _USUAL_HEADER_BYTES + member.compressed_size)
    if len(block) < _HEADER.size or not block.startswith(_SIGNATURE):
        raise DamagedArchive("the member's header is missing")
    _, name_length, extra_length = _HEADER.unpack_from(block)
    start = _HEADER.size + name_length + extra_length
    if start > _USUAL_HEADER_BYTES:
        block = read_range(member.offset, start + member.compressed_size)
    stream = io.BytesIO(block)
    stream.seek(start)
    return stream

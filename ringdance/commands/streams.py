"""Outputs that are written into and never replaced: pipes, terminals and open descriptors."""

import errno
import os
import re
from pathlib import Path
from typing import BinaryIO

from ringdance.disk.paths import real_path
from ringdance.utils import UserError, printable

_DESCRIPTOR_FOLDER = re.compile(r"/proc/\d+(/task/\d+)?/fd|/dev/fd")
_MOST_LINKS = 40  # As many as Linux follows.


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device such as /dev/null, or a name such as /dev/stdout."""
    return path.is_fifo() or path.is_char_device() or _names_a_descriptor(path)


def _names_a_descriptor(path: Path) -> bool:
    """/dev/stdout leads to a regular file if the shell has redirected it, and must still stay."""
    for _ in range(_MOST_LINKS):
        if _DESCRIPTOR_FOLDER.fullmatch(str(real_path(path.parent))):
            return True
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return False


def open_stream(path: Path) -> BinaryIO:
    """Open a stream for writing. A pipe that nothing reads is an error, and not an endless wait."""
    try:
        # Appending keeps what a shell's >> has put there.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno == errno.ENXIO and path.is_fifo():
            raise UserError(
                f"No program reads the pipe {printable(str(path))}.\n"
                "Start its reader first, or name a file with -o."
            ) from error
        raise
    os.set_blocking(descriptor, True)
    return open(descriptor, "wb")

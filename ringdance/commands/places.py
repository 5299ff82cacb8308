"""Checking, before any work is done, that a path can be written."""

import errno
import os
from pathlib import Path

from ringdance.utils import UserError, printable


def check_writable(path: Path, remedy: str, added_bytes: int = 0) -> None:
    """Raise `UserError` unless `path` could be made, with the folders that it lacks.

    `added_bytes` is how much longer than its name the name of its temporary file is.
    """
    check_reachable(path, remedy)
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(printable(f"{path} cannot be written in {folder}.") + f"\n{remedy}")
    lengths = [len(os.fsencode(name)) for name in path.absolute().relative_to(folder).parts]
    lengths[-1] += added_bytes
    # A file system without a limit answers -1.
    if hasattr(os, "pathconf") and 0 < os.pathconf(folder, "PC_NAME_MAX") < max(lengths):
        raise _unusable(path, os.strerror(errno.ENAMETOOLONG), remedy)


def check_reachable(path: Path, remedy: str) -> None:
    """Raise `UserError` for a loop of links, a name that is too long, or a closed folder."""
    try:
        path.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        cause = error.strerror or str(error)
        if error.errno == errno.ELOOP:
            cause = "its links form a loop"
        raise _unusable(path, cause, remedy) from error


def _unusable(path: Path, cause: str, remedy: str) -> UserError:
    return UserError(f"{printable(str(path))} cannot be written: {cause}.\n{remedy}")

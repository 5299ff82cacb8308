"""Reading files within the limits of `limits`, without waiting on a pipe that nothing writes to.

Every function raises OSError for a file that cannot be read, and `cannot_read` words that for the
user. Loader workers use this module, so it imports no torch.
"""

import contextlib
import errno
import json
import os
import re
import select
import stat
import sys
import tomllib
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

from ringdance.disk import limits
from ringdance.disk.limits import Limit, Refused, refused
from ringdance.utils import UserError, printable

FileName = str | os.PathLike[str]

_WAIT_FOR_WRITER_MILLISECONDS = 1000
_CHUNK_BYTES = limits.MIB
_NAME_A_FILE = "Name a regular file."
_SMALLEST_REFUSED_NUMBER = 10**limits.NUMBER.most
# A key such as a.b.c is nesting too, and tomllib's time grows with the square of its length.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{limits.NESTING.most}}}")

_FAULTS_OF_SYSTEM = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT),
    *(errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)


def cannot_read(error: OSError, name: FileName, remedy: str) -> UserError:
    """The user's error for a failed read. A `Refused` brings its own remedy."""
    if isinstance(error, Refused):
        remedy = error.remedy
    shown = printable(str(error.filename or name))
    return UserError(f"{shown} cannot be read: {error.strerror or error}.\n{remedy}")


def is_fault_of_system(error: BaseException | None) -> bool:
    """Whether a read failed for a cause that says nothing of the file, which may well be sound."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _FAULTS_OF_SYSTEM:
            return True
        error = error.__cause__
    return False


def open_file(path: FileName, buffering: int = -1) -> BinaryIO:
    """Open a regular file for reading. A pipe or a device is refused at once."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(path, "rb", buffering, opener=open_without_waiting))
        mode = os.fstat(file.fileno()).st_mode
        if not stat.S_ISREG(mode):
            raise _wrong_kind(path, mode)
        on_failure.pop_all()
        return file


def open_without_waiting(path: FileName, flags: int) -> int:
    """An `opener` for `open`. A plain open of a named pipe waits until its other end is opened."""
    if sys.platform == "win32":  # It has no such pipes.
        return os.open(path, flags)
    try:
        return os.open(path, flags | os.O_NONBLOCK)
    except BlockingIOError:  # A file server holds a lease on this regular file, and will return it.
        return os.open(path, flags)


def read_file(
    path: FileName,
    limit: Limit,
    allow_pipe: bool = False,
    check: Callable[[IO[bytes], int], None] | None = None,
) -> bytes:
    """A whole file. One that is over `limit` is refused by its size, before any of it is read.

    `allow_pipe` is for files that users name, which may be `<(command)` or /dev/stdin. `check`
    gets a regular file and its size before the read, and may raise.
    """
    with open(path, "rb", buffering=0, opener=open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            limit.check(status.st_size, path)
            if check:
                check(file, status.st_size)
            with within_memory(path):
                return file.read()
        is_pipe = stat.S_ISFIFO(status.st_mode)
        is_null = os.path.samestat(status, os.stat(os.devnull))
        if allow_pipe and (is_pipe or is_null or file.isatty()):
            return _read_pipe(file, path, limit)
        raise _wrong_kind(path, status.st_mode)


def _wrong_kind(path: FileName, mode: int) -> Refused:
    kind = "a pipe" if stat.S_ISFIFO(mode) else "a device"
    return refused(path, f"it is {kind}, not a regular file", _NAME_A_FILE)


def _read_pipe(file: IO[bytes], path: FileName, limit: Limit) -> bytes:
    """A writer may take any time over its output, but must have opened the pipe within a second."""
    poll = select.poll()
    poll.register(file, select.POLLIN)
    has_answered = bool(poll.poll(_WAIT_FOR_WRITER_MILLISECONDS))
    os.set_blocking(file.fileno(), True)
    content = read_stream(file, path, limit)  # Without a writer, this ends at once.
    if not content and not has_answered:
        raise refused(path, "it is a pipe that nothing writes to", _NAME_A_FILE)
    return content


def read_stream(stream: IO[bytes], name: FileName, limit: Limit) -> bytes:
    """The rest of a stream whose length is unknown. Reading stops as soon as it is over `limit`."""
    chunks: list[bytes] = []
    size = 0
    with within_memory(name):
        while True:
            chunk = stream.read(_CHUNK_BYTES)
            if not chunk:
                return b"".join(chunks)
            size += len(chunk)
            limit.check(size, name)
            chunks.append(chunk)


@contextlib.contextmanager
def within_memory(name: FileName) -> Iterator[None]:
    """Name the input that memory runs out on. One within its limit can still be too large here."""
    try:
        yield
    except MemoryError as error:
        remedy = "Check that it is the right file, or give the job more memory."
        raise refused(name, "it does not fit in memory", remedy) from error


def parse_json(content: bytes, name: FileName) -> Any:
    """Raises ValueError if it is not JSON, and `Refused` if it is over a limit."""
    with _parsing(name):
        return _checked(json.loads(content), name)


def parse_toml(text: str, name: FileName) -> dict[str, Any]:
    """Raises `tomllib.TOMLDecodeError` if it is not TOML, and `Refused` if it is over a limit."""
    if _DEEP_KEY.search(text):
        raise limits.NESTING.exceeded(name)
    with _parsing(name):
        return _checked(tomllib.loads(text), name)


@contextlib.contextmanager
def _parsing(name: FileName) -> Iterator[None]:
    """Python's own limits lie beyond ours, and stop a parser before its result can be checked."""
    try:
        with within_memory(name):
            yield
    except RecursionError:
        raise limits.NESTING.exceeded(name) from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError, UnicodeDecodeError):
        raise
    except ValueError:  # From int(), which takes 4,300 digits at most.
        raise limits.NUMBER.exceeded(name) from None


def _checked(parsed: Any, name: FileName) -> Any:
    """`parsed`, if later code can print it, compare it and turn its numbers into floats."""
    level = [parsed]
    for _ in range(limits.NESTING.most + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list):
                below += value
            elif isinstance(value, int) and abs(value) >= _SMALLEST_REFUSED_NUMBER:
                raise limits.NUMBER.exceeded(name)
        if not below:
            return parsed
        level = below
    raise limits.NESTING.exceeded(name)

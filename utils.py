"""The few helpers that several packages need: errors, text, whole files, locks."""

import codecs
import contextlib
import difflib
import errno
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

Sliced = TypeVar("Sliced", bound=Any)


class RunError(Exception):
    """A failure that needs no traceback: its message gives the cause and the remedy."""

    exit_code = 1


class UserError(RunError):
    """A mistake in flags, settings or data."""

    exit_code = 2


def say(text: str, stream: TextIO | None = None) -> None:
    """Print with a single write, because launchers tag and interleave each write."""
    stream = stream or sys.stdout
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # Python would try again at exit, and fail a run that went well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    except OSError:
        pass  # A full log file is no reason to lose a run.


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def launcher_has_terminal() -> bool:
    """A rank writes to pipes. The horovodrun that ringdance builds says where they end."""
    return os.environ.get("HOROVODRUN_ON_TERMINAL") == "1"


def progress_bar(**options: Any) -> "tqdm":
    from tqdm import tqdm  # Not at the top, so that `ringdance doctor` can report it missing.

    if launcher_has_terminal():
        # The launcher keeps no order between the two streams, and the lines go to this one.
        options.setdefault("file", sys.stdout)
    # Launchers and containers give terminals of no size, on which tqdm would draw nothing.
    return tqdm(ncols=max(60, min(120, shutil.get_terminal_size().columns)), nrows=24, **options)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; or nothing."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1) or [k for k in known if word in k]
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """With escapes for line ends, a terminal's control codes, and bytes that are no text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def require(purpose: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{purpose} needs {', '.join(missing)}.\n"
            f"Run pip install {' '.join(missing)}, or install ringdance with the extra [{extra}]."
        )


def some_of(items: Sequence[str], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def chunks(whole: Sliced, length: int) -> list[Sliced]:
    """Consecutive slices of `length`. The last may be shorter."""
    return [whole[at : at + length] for at in range(0, len(whole), length)]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringdance"


def decode_text(content: bytes) -> str:
    """Text as editors save it: UTF-8, or with a byte order mark also UTF-16."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig")


@contextlib.contextmanager
def atomic_write(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, even across a kill or a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            _link_or_move(path, keep_old_as)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _link_or_move(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        source.replace(target)


def try_lock(file: BinaryIO) -> bool:
    """Lock `file` until it is closed or the process ends. False if another process holds it."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        warn(f"{file.name} cannot be locked ({error.strerror}). Keep other jobs out of its folder.")
    return True

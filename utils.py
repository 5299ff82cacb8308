"""The few helpers that several packages need: errors, text, whole files, locks."""

import contextlib
import contextvars
import difflib
import errno
import functools
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

Sliced = TypeVar("Sliced", bound=Any)

# What a terminal obeys and does not show: control codes other than the line feed, and the marks
# that reorder a line or end it. Joiners and special spaces belong to many scripts, and stay.
_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CLOSE_ENOUGH = 0.75
_SHORTEST_PART = 4
_IS_QUIET = contextvars.ContextVar("is_quiet", default=False)


class RunError(Exception):
    """A failure that needs no traceback: its message gives the cause and the remedy."""

    exit_code = 1


class UserError(RunError):
    """A mistake in flags, settings or data."""

    exit_code = 2


class Busy(OSError):
    """Another job holds the lock on a file."""


@contextlib.contextmanager
def quietly(is_quiet: bool = True) -> Iterator[None]:
    """Within this block, print no progress. Warnings and errors still go to stderr."""
    before = _IS_QUIET.set(is_quiet or _IS_QUIET.get())
    try:
        yield
    finally:
        _IS_QUIET.reset(before)


def say(text: str, stream: TextIO | None = None) -> None:
    """Print a message. Control codes, which may come with any name, are shown as escapes."""
    if stream is None and _IS_QUIET.get():
        return
    write_line(_CONTROL_CODES.sub(lambda code: printable(code[0]), text), stream)


def write_line(text: str, stream: TextIO | None = None) -> None:
    """Print text as it is, with a single write, because launchers tag and interleave each write."""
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

    if _IS_QUIET.get():
        options["disable"] = True
    if launcher_has_terminal():
        # The launcher keeps no order between the two streams, and the lines go to this one.
        options.setdefault("file", sys.stdout)
    # Launchers and containers give terminals of no size, on which tqdm would draw nothing.
    return tqdm(ncols=max(60, min(120, shutil.get_terminal_size().columns)), nrows=24, **options)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests a close known word, with a leading space; or nothing."""
    # Without the dashes, which would make any two short flags look alike.
    by_letters = {each.lstrip("-"): each for each in known}
    letters = word.lstrip("-")
    nearest = difflib.get_close_matches(letters, by_letters, n=1, cutoff=_CLOSE_ENOUGH)
    if not nearest and len(letters) >= _SHORTEST_PART:
        nearest = [each for each in by_letters if letters in re.split("[-_]", each)]
    return f" Did you mean {by_letters[nearest[0]]}?" if nearest else ""


def printable(text: str) -> str:
    """With escapes for line ends, a terminal's control codes, and bytes that are no text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def first_line(error: BaseException | str) -> str:
    """Return the first line of an error's message without its full stop, to quote in another."""
    lines = str(error).strip().splitlines()
    if not lines:
        return ""
    return lines[0].rstrip(".")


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
    """The folder for all that ringdance can make again. Raises OSError for a user with no home."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if home.startswith("~/"):  # As for a container's arbitrary user.
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder", home)
    return Path(home) / "ringdance"


def decode_text(content: bytes, code_pages: Sequence[str] = ()) -> str:
    """Text as editors save it: UTF-8, UTF-16 or UTF-32 by its mark, or one of `code_pages`.

    Raises UnicodeDecodeError if none fits.
    """
    return text_and_encoding(content, code_pages)[0]


def text_and_encoding(content: bytes, code_pages: Sequence[str] = ()) -> tuple[str, str]:
    """Return what `decode_text` does, and the name of the encoding that fitted."""
    from charset_normalizer import from_bytes  # Not at the top: the installer has no packages.

    # With no sample to score, the first encoding that fits is taken. Scores are made for prose:
    # they take a short table with "€" in UTF-8 for cp1252, and "café" in cp1252 for Urdu.
    match = from_bytes(
        content,
        steps=1,
        chunk_size=0,
        cp_isolation=["utf_8", "utf_16", "utf_32", *code_pages],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise UnicodeDecodeError("utf-8", content, 0, len(content), "it is not Unicode text")
    return str(match), match.encoding


@contextlib.contextmanager
def atomic_write(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, even across a kill or a power cut.

    Raises `Busy` if another job is writing the same file.
    """
    partial = path.with_name(f".{path.name}.partial")
    with open_locked(partial) as file:
        try:
            if os.fstat(file.fileno()).st_size:  # A killed writer has left it.
                file.truncate(0)
            yield file
            file.flush()
            os.fsync(file.fileno())
            close_on_windows(file)
            if keep_old_as and path.exists():
                _keep_as(path, keep_old_as)
            partial.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):
                if not file.closed and _is_at(file, partial):
                    close_on_windows(file)
                    partial.unlink()
            raise
    sync_folder(path.parent)


def close_on_windows(file: BinaryIO) -> None:
    """Call it before renaming or deleting a locked file. Elsewhere the lock lasts through that."""
    if sys.platform == "win32":
        file.close()


def _keep_as(source: Path, target: Path) -> None:
    """Give `source` a second name. Where there are no hard links, it loses the first."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        source.replace(target)


def sync_folder(folder: Path) -> None:
    """Make the folder's entries last through a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_locked(path: Path, wait: bool = False) -> BinaryIO:
    """Open or make a file for reading and writing, and lock it until it is closed.

    The holder may rename or delete it. Raises `Busy` if another job holds it, unless told to wait.
    """
    while True:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open(path, "r+b", opener=_open_or_make))
            if not try_lock(file, wait):
                raise Busy(errno.EAGAIN, "another job is writing it", str(path))
            # The last holder may have renamed it between the opening and the locking.
            if _is_at(file, path):
                on_failure.pop_all()
                return file


def _open_or_make(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def try_lock(file: BinaryIO, wait: bool = False) -> bool:
    """Lock `file` until it is closed or the process ends. False if another process holds it."""
    from filelock import lock_descriptor  # Not at the top: the installer runs without packages.

    try:
        return lock_descriptor(file.fileno(), blocking=wait)
    except OSError as error:
        _warn_of_no_locks(os.path.dirname(os.path.abspath(file.name)), error.strerror)
    return True


@functools.cache
def _warn_of_no_locks(folder: str, cause: str) -> None:
    warn(f"Files in {folder} cannot be locked ({cause}). Keep other jobs out of that folder.")

"""The files that commands write: none replaces another unasked, and none is left half written."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from ringdance.commands.data_options import path
from ringdance.commands.places import check_reachable, check_writable
from ringdance.commands.protected import refuse_own_files
from ringdance.commands.streams import is_stream, open_stream
from ringdance.disk.staging import Staging
from ringdance.utils import (
    Busy,
    RunError,
    UserError,
    atomic_write,
    close_on_windows,
    open_locked,
    printable,
)

_OTHER_PLACE = "Name another place with -o."
# The hidden files beside an output are called .NAME.partial and .NAME.staging.
_ADDED_BYTES = len("..partial")


def add_output_arguments(
    parser: argparse.ArgumentParser, about: str, default: str | None = None, required: bool = False
) -> None:
    about += f" The default is {default}." if default else ""
    parser.add_argument(
        "-o", "--out", type=path, default=default, required=required, metavar="FILE", help=about
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace that file if it exists.")


def check_output(file: Path, overwrite: bool, suffixes: tuple[str, ...] = ()) -> None:
    """Raise `UserError` if `file` may not be written. Call it before the work, so none is lost."""
    shown = printable(str(file))
    check_reachable(file, _OTHER_PLACE)
    if file.is_dir():
        raise UserError(f"{shown} is a folder.\nName a file with -o.")
    if file.is_socket() or file.is_block_device():
        raise UserError(f"{shown} is a socket or a disk.\nName a file with -o.")
    if suffixes and file.suffix.lower() not in suffixes:
        raise UserError(f"{shown} has an unknown ending.\nUse {' or '.join(suffixes)}.")
    refuse_own_files(file)
    if is_stream(file):
        return
    if os.path.lexists(file) and not overwrite:
        raise UserError(f"{shown} exists.\nName another file with -o, or add --overwrite.")
    check_writable(file, _OTHER_PLACE, _ADDED_BYTES)


def check_together(files: Sequence[Path], overwrite: bool) -> None:
    """Do as `check_output` for files of one folder that `write_together` will write."""
    staging = _staging(files[0])
    if os.path.lexists(staging.path):  # A killed job may have left links in place of the files.
        with _explained(files[0]), _locked(files):
            staging.discard()
    _check_regular(files, overwrite)


@contextlib.contextmanager
def writing(file: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Open an output. A file appears whole when the block ends; a stream is written into."""
    with _explained(file):
        if is_stream(file):
            with open_stream(file) as output:
                yield output
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as output:
            yield output
            _check_regular([file], overwrite)  # Again: it may have appeared meanwhile.


def write_together(
    contents: Mapping[Path, bytes], overwrite: bool, obsolete: Sequence[Path] = ()
) -> None:
    """Replace files of one folder at once, and remove the `obsolete` ones that went with them."""
    files = [*contents, *obsolete]
    staging = _staging(files[0])
    with _explained(files[0]):
        files[0].parent.mkdir(parents=True, exist_ok=True)
        with _locked(files):
            try:
                new = staging.begin()
                for file, content in contents.items():
                    with atomic_write(new / file.name) as output:
                        output.write(content)
                _check_regular(files, overwrite)  # Again: one may have appeared meanwhile.
                staging.publish(obsolete)
            finally:
                with contextlib.suppress(OSError):
                    staging.discard()


def _check_regular(files: Sequence[Path], overwrite: bool) -> None:
    for file in files:
        check_reachable(file, _OTHER_PLACE)
        if is_stream(file):
            raise UserError(
                f"{printable(str(file))} is a pipe or a device, and this output needs regular "
                "files.\nName another file with -o."
            )
    for file in files:
        check_output(file, overwrite)


def _staging(file: Path) -> Staging:
    return Staging(file.parent, f".{file.name}.staging")


@contextlib.contextmanager
def _locked(files: Sequence[Path]) -> Iterator[None]:
    """Hold the files that `atomic_write` locks, which keeps writers of a single file out too."""
    with contextlib.ExitStack() as locks:
        for file in files:
            partial = file.with_name(f".{file.name}.partial")
            lock = locks.enter_context(open_locked(partial))
            locks.callback(partial.unlink)
            locks.callback(close_on_windows, lock)
        yield


@contextlib.contextmanager
def _explained(file: Path) -> Iterator[None]:
    shown = printable(str(file))
    try:
        yield
    except Busy as error:
        raise UserError(
            f"Another job is writing {shown}.\nWait for it to end, or name another file with -o."
        ) from error
    except BrokenPipeError as error:
        raise RunError(
            f"The program that read {shown} has ended before the output did.\n"
            "Check that program, or name a file with -o."
        ) from error
    except OSError as error:
        raise RunError(
            f"{shown} cannot be written: {error.strerror or error}.\n"
            "Free some space, or name another place with -o."
        ) from error

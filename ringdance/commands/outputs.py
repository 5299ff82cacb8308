"""The files that commands write: none replaces another unasked, and none is left half written."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ringdance.commands.data_options import path
from utils import RunError, UserError, atomic_write


def add_output_arguments(
    parser: argparse.ArgumentParser, about: str, default: str | None = None, required: bool = False
) -> None:
    about += f"; default: {default}" if default else ""
    parser.add_argument(
        "-o", "--out", type=path, default=default, required=required, metavar="FILE", help=about
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def check_output(file: Path, overwrite: bool, suffixes: tuple[str, ...] = ()) -> None:
    """Before the work, so that none is lost to a name that cannot be written."""
    if file.is_dir():
        raise UserError(f"{file} is a folder.\nName a file with -o.")
    if suffixes and file.suffix.lower() not in suffixes:
        raise UserError(f"{file} has an unknown ending.\nUse {' or '.join(suffixes)}.")
    if os.path.lexists(file) and not overwrite:
        raise UserError(f"{file} exists.\nName another file with -o, or add --overwrite.")
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"{file} cannot be written in {folder}.\nName another place with -o.")


@contextlib.contextmanager
def writing(file: Path, overwrite: bool) -> Iterator[BinaryIO]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as output:
            yield output
            check_output(file, overwrite)  # Again: it may have appeared meanwhile.
    except OSError as error:
        raise RunError(
            f"{file} cannot be written: {error.strerror or error}.\n"
            "Free some space, or name another place with -o."
        ) from error

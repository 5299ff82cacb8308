"""What the data commands share: naming the data, and showing progress."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ringdance.config.ranges import MOST_COUNT, MOST_WORKERS, whole_number
from ringdance.runtime import cpu
from ringdance.utils import UserError, progress_bar, say

if TYPE_CHECKING:
    from ringdance.data.readers.source import Source

_SECONDS_BETWEEN_LINES = 10


def at_least(lowest: int, highest: int = MOST_COUNT) -> Callable[[str], int]:
    """Make the argparse type of a flag that takes a whole number from `lowest` to `highest`."""
    return whole_number(lowest, highest)


def path(text: str) -> Path:
    """Convert an argument to a path, with ~ expanded."""
    return Path(text).expanduser()


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name the data, and -j."""
    parser.add_argument(
        "data", nargs="?", type=path, metavar="DATA", help="Read this data, as training does."
    )
    for flag, metavar, about in (
        ("--train-dir", "DIR", "Read the training images from the class folders in DIR."),
        ("--val-dir", "DIR", "Read the validation images from DIR."),
        ("--val-labels", "FILE", "Read the classes of a flat validation folder from this table."),
    ):
        parser.add_argument(flag, type=path, metavar=metavar, help=about)
    parser.add_argument(
        "--max-pixels",
        type=at_least(1),
        metavar="N",
        help="Count an image with more than N pixels as broken.",
    )
    parser.add_argument(
        "-j",
        "--workers",
        type=at_least(0, MOST_WORKERS),
        metavar="N",
        help="Read images in N processes. The default is one for each core.",
    )


def source_of(options: argparse.Namespace) -> "Source":
    """Describe the data that the arguments name."""
    from ringdance.data.pixels.decoding import DEFAULT_MAX_PIXELS, Decoding
    from ringdance.data.readers.source import Source

    if not (options.data or options.train_dir or options.val_dir):
        raise UserError("No data is named.\nGive DATA, or --train-dir and --val-dir.")
    return Source(
        options.data,
        train_dir=options.train_dir,
        val_dir=options.val_dir,
        val_labels=options.val_labels,
        decoding=Decoding(max_pixels=options.max_pixels or DEFAULT_MAX_PIXELS),
    )


def worker_count(options: argparse.Namespace) -> int:
    """Return -j, or else the number of usable cores."""
    return cpu.usable_cpus() if options.workers is None else options.workers


@contextlib.contextmanager
def progress(
    verb: str, total: int, stream: TextIO | None = None
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of images done. A log file gets plain lines."""
    if sys.stderr and sys.stderr.isatty():
        with progress_bar(desc=verb, total=total, unit=" images", leave=False) as bar:
            yield bar.update
        return
    done, told = 0, -float("inf")

    def advance(count: int) -> None:
        nonlocal done, told
        done += count
        if count and (done == total or time.monotonic() > told + _SECONDS_BETWEEN_LINES):
            say(f"{verb} {done:,}/{total:,} images", stream)
            told = time.monotonic()

    yield advance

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
# The trainer's schema checks their values. It cannot supply the flags, since `ringdance doctor`
# builds this parser too, and must run where the schema's library is missing.
_TRAINERS_SETTINGS = {
    "class_folders": ("top|leaf", "Take the class from this level of nested folders."),
    "labels": ("FILE", "Read the labels from this table."),
    "image_column": ("COLUMN", "Take the file names from the column with this header or number."),
    "label_column": ("COLUMN", "Take the labels from this column, or from several as in A,B,C."),
    "group_column": ("COLUMN", "Take each image's subject from this column."),
    "split_column": ("COLUMN", "Take each image's split from this column, or from none."),
    "ignore_labels": ("NAMES", "Leave out the rows with these labels, separated by commas."),
    "label_separator": (
        "CHARACTER",
        "Split labels at this character, or write space or none.",
    ),
    "pixel_range": ("LOW,HIGH", "Make these values black and white in files of more than 8 bits."),
}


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
        ("--test-dir", "DIR", "Read the test images from the class folders in DIR."),
    ):
        parser.add_argument(flag, type=path, metavar=metavar, help=about)
    for name, (metavar, about) in _TRAINERS_SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=about)
    parser.add_argument(
        "--multi-label", action="store_true", help="Let an image have any number of labels."
    )
    parser.add_argument(
        "--open-set",
        action="store_true",
        help="Let the validation and test images have other classes than the training images.",
    )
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
    from ringdance.config.checking import check_layer
    from ringdance.data.pixels.decoding import DEFAULT_MAX_PIXELS, Decoding
    from ringdance.data.readers.source import Source
    from ringdance.data.tables.options import TableOptions

    values = {name: getattr(options, name, None) for name in (*_TRAINERS_SETTINGS, "multi_label")}
    typed = check_layer({name: value for name, value in values.items() if value is not None})
    if not (options.data or options.train_dir or options.val_dir or typed.get("labels")):
        raise UserError("No data is named.\nGive DATA, or --train-dir and --val-dir.")
    return Source(
        options.data,
        train_dir=options.train_dir,
        val_dir=options.val_dir,
        val_labels=options.val_labels,
        decoding=Decoding(
            max_pixels=options.max_pixels or DEFAULT_MAX_PIXELS,
            pixel_range=typed.get("pixel_range"),
        ),
        test_dir=getattr(options, "test_dir", None),
        class_folders=typed.get("class_folders", "top"),
        table=TableOptions.of(typed),
        open_set=getattr(options, "open_set", False),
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

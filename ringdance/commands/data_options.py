"""What the data commands share: naming the data, and showing progress."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ringdance.config.ranges import MOST_COUNT, MOST_WORKERS, whole_number
from ringdance.data.tables.options import TableOptions
from ringdance.runtime import cpu
from ringdance.utils import UserError, progress_bar, say

if TYPE_CHECKING:
    from ringdance.data.readers.source import Source

_SECONDS_BETWEEN_LINES = 10
# These have the same flags and checks as in training.
_TRAINERS_SETTINGS = (
    *(field.name for field in fields(TableOptions)),
    *("class_folders", "pixel_range"),
)


def at_least(lowest: int, highest: int = MOST_COUNT) -> Callable[[str], int]:
    """Make the argparse type of a flag that takes a whole number from `lowest` to `highest`."""
    return whole_number(lowest, highest)


def path(text: str) -> Path:
    """Convert an argument to a path, with ~ expanded."""
    return Path(text).expanduser()


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name the data, and -j."""
    from ringdance.config.flags import flag_keywords
    from ringdance.config.settings import Settings
    from ringdance.config.settings import flag as flag_of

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
    for name in _TRAINERS_SETTINGS:
        about = Settings.model_fields[name]
        keywords = flag_keywords(name, about)
        parser.add_argument(flag_of(name), dest=name, help=about.description, **keywords)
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

    values = {name: getattr(options, name, None) for name in _TRAINERS_SETTINGS}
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

"""Every limit on the size, count and depth of an input. docs/limits.md has the same table.

Each lies well above what real data needs, so that only a wrong or a damaged file meets it.
"""

import errno
import os
from dataclasses import dataclass

MIB = 2**20
GIB = 2**30


class Refused(OSError):
    """An input is over a limit, or is the wrong kind of file. `strerror` gives the cause.

    It is an OSError so that code which copes with an unreadable file copes with this one too.
    """

    remedy = ""


def refused(name: str | os.PathLike[str], cause: str, remedy: str) -> Refused:
    """The error for the input `name`. The cause reads on from "NAME cannot be read: "."""
    error = Refused(errno.EINVAL, cause, os.fspath(name))
    error.remedy = remedy
    return error


@dataclass(frozen=True)
class Limit:
    """`subject` may have `most` of `unit`. `remedy` says what to do about one that has more."""

    subject: str
    most: int
    unit: str
    remedy: str

    def __str__(self) -> str:
        if self.unit == "bytes" and self.most % GIB == 0:
            return f"{self.most // GIB:,} GiB"
        if self.unit == "bytes" and self.most % MIB == 0:
            return f"{self.most // MIB:,} MiB"
        return f"{self.most:,} {self.unit}"

    def check(self, amount: int, name: str | os.PathLike[str]) -> None:
        """Raise `Refused` for the input `name` if `amount` is over the limit."""
        if amount > self.most:
            raise self.exceeded(name)

    def exceeded(self, name: str | os.PathLike[str]) -> Refused:
        return refused(name, f"it is over the limit of {self} for {self.subject}", self.remedy)


_WRONG_FILE = "Check that it is the right file, or copy it again."

# Images and their folders
IMAGE_FILE = Limit("an image file", 4 * GIB, "bytes", "Store the image at a smaller size.")
PATHS_TO_A_FOLDER = Limit(
    "the ways to one folder through links",
    1000,
    "paths",
    "Links to further links list the same images many times over. Name data without them.",
)
IMAGE_TAR_MEMBERS = Limit(
    "a tar file of images", 1_000_000_000, "members", "Unpack it, and name the folder."
)

# Labels
LABEL_TABLE = Limit("a table of labels", 4 * GIB, "bytes", _WRONG_FILE)
TABLE_COLUMNS = Limit(
    "a row of a table of labels", 20_000, "cells", "Put the names of an image's labels in one cell."
)
DEVKIT_FILE = Limit("meta.bin or a file of ImageNet's devkit", 64 * MIB, "bytes", _WRONG_FILE)

# CIFAR, packs and archives
CIFAR_FILE = Limit(
    "a file of CIFAR", 4 * GIB, "bytes", "Copy it again, or store so many images in class folders."
)
PACK_MANIFEST = Limit("a pack's manifest", 2 * GIB, "bytes", "Copy the pack again.")
ARCHIVE_MEMBERS = Limit(
    "an archive of CIFAR or of the devkit", 1_000_000, "members", "Unpack it, and name the folder."
)
TAR_HEADER = Limit("the name and attributes of a tar file's member", MIB, "bytes", _WRONG_FILE)
UNPACKING = Limit(
    "what a compressed file unpacks to",
    200,
    "times its size",
    "Check that it is the right file. If it is, store it without compression.",
)
# Small files can be very regular, so UNPACKING holds only for what unpacks to more than this.
UNPACKED_FREELY_BYTES = 256 * MIB

# Settings, runs and weights
CONFIG_FILE = Limit("a file of settings", MIB, "bytes", "Name a TOML file of settings.")
SUMMARY_FILE = Limit("a run's summary", 16 * MIB, "bytes", _WRONG_FILE)
METRICS_FILE = Limit(
    "a run's metrics", 4 * GIB, "bytes", "Move it aside. The run can go on without its records."
)
# models/ imports nothing of ringdance, so it has its own copies of this and of UNPACKING.
WEIGHTS_CONFIG = Limit("the config.json beside weights", GIB, "bytes", _WRONG_FILE)
NESTING = Limit("nesting in JSON or TOML", 32, "levels", _WRONG_FILE)
NUMBER = Limit("a whole number in JSON or TOML", 100, "digits", "Correct the number.")

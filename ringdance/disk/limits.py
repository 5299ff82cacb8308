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

IMAGE_FILE = Limit("an image file", 4 * GIB, "bytes", "Store the image at a smaller size.")
CONFIG_FILE = Limit("a file of settings", MIB, "bytes", "Name a TOML file of settings.")
SUMMARY_FILE = Limit("a run's summary", 16 * MIB, "bytes", _WRONG_FILE)
METRICS_FILE = Limit(
    "a run's metrics", 4 * GIB, "bytes", "Move it aside. The run can go on without its records."
)
NESTING = Limit("nesting in JSON or TOML", 32, "levels", _WRONG_FILE)
NUMBER = Limit("a whole number in JSON or TOML", 100, "digits", "Correct the number.")

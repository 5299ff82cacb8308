"""The ranges of numbers that users may give, and the words for them in messages and the manual."""

import argparse
import contextlib
import re
import reprlib
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

# These three are far above any real use, so that a row of nines can stand for "never".
MOST_COUNT = 10**18  # It fits a 64-bit integer.
MOST_FACTOR = 1e30  # It fits a float32.
MOST_AMOUNT = 1e100  # Its product with a count is finite.

MOST_WORKERS = 4096
MOST_RANKS = 1_000_000

_LONGEST_PLAIN_NUMBER = 10**12
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 120


class Range(NamedTuple):
    """Holds the bounds of a number. It prints as text such as "from 0 to 1"."""

    lowest: float
    highest: float
    includes_lowest: bool = True
    includes_highest: bool = True

    def __str__(self) -> str:
        lowest, highest = _number_text(self.lowest), _number_text(self.highest)
        if self.includes_lowest and self.includes_highest:
            return f"from {lowest} to {highest}"
        above = "at least" if self.includes_lowest else "above"
        below = "at most" if self.includes_highest else "less than"
        return f"{above} {lowest} and {below} {highest}"


def _number_text(number: float) -> str:
    if abs(number) > _LONGEST_PLAIN_NUMBER:
        return f"{number:g}".replace("e+", "e")
    return f"{number:,.13g}"


def quoted(value: object) -> str:
    """Quote a bad value for an error message, on one line and shortened if it is long."""
    try:
        return _SHORT_REPR.repr(value)
    except ValueError:  # Python refuses to print so long an integer, and TOML has hexadecimal ones.
        return "a number of thousands of digits"


def command_words(arguments: Sequence[str] | None) -> list[str]:
    """Return the words for argparse, which would take the -1000,400 of a range for a flag.

    `arguments` defaults to those of this process.
    """
    words: list[str] = []
    for word in sys.argv[1:] if arguments is None else arguments:
        if words[-1:] == ["--pixel-range"] and re.match(r"-[\d.]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Make the argparse type of a flag that takes a whole number between these bounds."""

    def number(text: str) -> int:
        with contextlib.suppress(ValueError):
            if lowest <= int(text) <= highest:
                return int(text)
        raise argparse.ArgumentTypeError(
            f"{quoted(text)} is not a whole number {Range(lowest, highest)}"
        )

    return number

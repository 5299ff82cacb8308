"""Comparing paths by the files that they lead to, and moving a file out of the way."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from ringdance.utils import UserError


def real_path(path: Path | str) -> Path:
    """The absolute path without links. Unlike `Path.resolve`, it does not raise on a link loop."""
    return Path(os.path.realpath(path))


def is_same(first: Path, second: Path) -> bool:
    """Whether both name one file or folder: by a link, a second mount or another letter case."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return real_path(first) == real_path(second)


def lies_within(path: Path, place: Path) -> bool:
    """Whether `path`, which need not exist, is `place` or lies at any depth in it."""
    # If `path` is a link, then both the link and what it leads to count.
    target, folder_of_link = real_path(path), real_path(path.parent)
    candidates = [target, *target.parents]
    if os.path.islink(path):
        candidates += [folder_of_link, *folder_of_link.parents]
    return any(is_same(candidate, place) for candidate in candidates)


def set_aside(file: Path, ending: str) -> Path:
    """Add `ending` to the file's name, and a number if that name is taken. Returns the new path."""
    endings = itertools.chain([ending], (f"{ending}-{number}" for number in itertools.count(2)))
    paths = (file.with_name(f"{file.name}.{each}") for each in endings)
    return file.replace(next(path for path in paths if not os.path.lexists(path)))


def refuse_overlap(output: Path, inputs: Iterable[Path], remedy: str) -> None:
    """Raise `UserError` if `output` is one of the `inputs`, or lies inside one."""
    for place in inputs:
        if is_same(output, place):
            raise UserError(f"{output} is the input {place} itself.\n{remedy}")
        if lies_within(output, place):
            raise UserError(f"{output} lies inside the input {place}.\n{remedy}")

"""Class names and their numbers: one map for both splits, matched by name."""

import functools
import re
from collections.abc import Iterable, Sequence
from importlib import resources

import numpy as np
from numpy.typing import ArrayLike, NDArray

WNID = re.compile(r"n\d{8}")


@functools.cache
def imagenet_classes() -> list[str]:
    """The 1,000 wnids of ILSVRC2012, in the order of published classifiers' outputs."""
    return resources.files(__package__).joinpath("wnids.txt").read_text().split()


def are_wnids(names: Iterable[str]) -> bool:
    """Whether all names are WordNet IDs, as ImageNet's classes are."""
    return all(WNID.fullmatch(name) for name in names)


def are_numbers(names: Iterable[str]) -> bool:
    """Whether all names consist of digits."""
    return all(name.isascii() and name.isdigit() for name in names)


def class_order(names: Iterable[str]) -> list[str]:
    """Sorted as text, as torchvision does. If all names are numbers, 2 comes before 10."""
    ordered = sorted(set(names))
    return sorted(ordered, key=_by_value) if are_numbers(ordered) else ordered


def _by_value(digits: str) -> tuple[int, str]:
    """The order of `int`, which refuses very long numbers."""
    significant = digits.lstrip("0")
    return len(significant), significant


def used_classes(labels: ArrayLike, classes: Sequence[str]) -> list[str]:
    """Return the names of the classes that occur among `labels`."""
    counts = np.bincount(np.asarray(labels), minlength=len(classes))
    return [classes[label] for label in np.flatnonzero(counts).tolist()]


def numbers_under(old: Sequence[str], new: Sequence[str]) -> NDArray[np.int32]:
    """The number that each of the classes `old` has among `new`, or -1 if it has none."""
    numbers = {name: number for number, name in enumerate(new)}
    return np.array([numbers.get(name, -1) for name in old], np.int32)


def renumber(labels: ArrayLike, old: Sequence[str], new: Sequence[str]) -> NDArray[np.int32]:
    """`labels` under the map `new`, which must hold every class that they use."""
    renumbered = numbers_under(old, new)[np.asarray(labels)]
    assert not (renumbered < 0).any()
    return renumbered

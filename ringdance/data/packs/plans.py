"""Which images go into which shard."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.label_sets import LabelSets
from ringdance.data.order import Draw, sample_hashes
from ringdance.data.packs.shards import Files, Original
from ringdance.utils import chunks

# Even a small data set gets several shards, so all cores work and an interruption costs little.
_WANTED_SHARDS, _FEWEST_IMAGES, _MOST_IMAGES = 16, 64, 20_000
_PROBES = 200


@dataclass(frozen=True)
class SplitPlan:
    """`files` gives names and labels, `shards` each shard's samples, `originals` its content."""

    files: FileList
    shards: list[NDArray[np.int64]]
    originals: Callable[[int], Iterable[Original]]


@dataclass(frozen=True)
class Plan:
    """`splits` has train and val, and test if there is one. The rest is as in `FileData`."""

    name: str
    classes: list[str]
    splits: dict[str, SplitPlan]
    notes: tuple[str, ...] = ()
    label_sets: LabelSets | None = None
    val_is_test: bool = False


def plan_files(data: FileData, shard_bytes: int) -> Plan:
    splits = {"train": _plan(data.train, shard_bytes), "val": _plan(data.val, shard_bytes)}
    if len(data.test):
        splits["test"] = _plan(data.test, shard_bytes)
    return Plan(data.name, data.classes, splits, data.notes, data.label_sets, data.val_is_test)


def _plan(files: FileList, shard_bytes: int) -> SplitPlan:
    sizes = [1]
    for location in files.spread(_PROBES):
        with contextlib.suppress(OSError):
            sizes.append(location.length if location.member else os.path.getsize(location.path))
    wanted = max(_FEWEST_IMAGES, math.ceil(len(files) / _WANTED_SHARDS))
    count = max(1, min(wanted, _MOST_IMAGES, int(shard_bytes / np.mean(sizes))))
    # Shuffled for readers that stream the shards. Our index restores the order of the source.
    order = np.argsort(sample_hashes(0, 0, Draw.PACK, len(files)))
    shards = chunks(order, count)
    return SplitPlan(files, shards, lambda n: Files([files.location(s) for s in shards[n]]))

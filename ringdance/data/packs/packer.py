"""Writing a pack: shards in parallel, each recorded when whole, and the manifest last."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ringdance.data.digests import split_digest
from ringdance.data.files.broken import refuse_over_budget
from ringdance.data.files.list_cache import Listing, write_list
from ringdance.data.packs.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    PLAIN_VERSION,
    Checksum,
    Manifest,
    checksum,
    index_name,
    open_pack,
    read_manifest,
)
from ringdance.data.packs.ownership import TIMM_INFO, shard_name
from ringdance.data.packs.pack_folder import PackFolder, Workplace
from ringdance.data.packs.plans import Plan, SplitPlan
from ringdance.data.packs.shards import Encoding, Shard, ShardTask, write_shard
from ringdance.data.workers import Workers, plain_job
from ringdance.utils import RunError, UserError, atomic_write, printable


class Packer:
    """Packs `plan` into `folder`. A pack that is there stays usable until the new one is whole.

    After `write`, `broken` has the causes by name, and `kept_shards` counts the shards that an
    interrupted try had finished.
    """

    def __init__(self, plan: Plan, folder: Path, encoding: Encoding) -> None:
        self.broken: dict[str, str] = {}
        self.kept_shards = 0
        self._plan, self._folder, self._encoding = plan, folder, encoding
        self._shard_names = {
            name: [shard_name(name, number) for number in range(len(split.shards))]
            for name, split in plan.splits.items()
        }
        # Unfinished and finished packs on users' disks are recognized by this very digest.
        splits = [
            (split_digest(split.files, plan.label_sets), list(map(len, split.shards)))
            for split in plan.splits.values()
        ]
        self._digest = hashlib.sha256(repr((plan.classes, splits, encoding)).encode()).hexdigest()

    def is_done(self) -> bool:
        """Whether the folder holds this very pack, whole."""
        with contextlib.suppress(UserError, OSError):
            return read_manifest(self._folder).plan == self._digest and bool(
                open_pack(self._folder)
            )
        return False

    def write(
        self,
        workers: int,
        overwrite: bool,
        max_broken: int | None,
        advance: Callable[[int], object],
    ) -> Manifest:
        """`advance` is called with each number of images that is done."""
        folder = PackFolder(self._folder)
        names = [name for split in self._shard_names.values() for name in split]
        try:
            with (
                folder.claimed(self._digest, names, overwrite) as place,
                Workers(plain_job(write_shard), workers) as pool,
            ):
                return self._write_splits(place, pool, max_broken, advance)
        except OSError as error:
            raise RunError(
                f"{printable(str(self._folder))} cannot be written: {error.strerror or error}.\n"
                "Free some space or check the permissions, and run the same command again."
            ) from error

    def _write_splits(
        self,
        place: Workplace,
        pool: Workers[ShardTask, Shard],
        max_broken: int | None,
        advance: Callable[[int], object],
    ) -> Manifest:
        files: dict[str, Checksum] = {}
        info: dict[str, dict[str, Any]] = {}
        for split, plan in self._plan.splits.items():
            shards = self._write_shards(place, split, pool, advance)
            broken = {name: why for s in shards.values() for name, why in s.broken.items()}
            refuse_over_budget(broken, split, len(plan.files), max_broken)
            self.broken |= broken
            files |= {n: Checksum(bytes=s.size, sha256=s.sha256) for n, s in shards.items()}
            index = index_name(split)
            files[index] = self._write_index(place.files / index, plan, shards)
            info[split] = {
                "name": split,
                "num_samples": len(plan.files),
                "filenames": list(shards),
                "shard_lengths": list(map(len, plan.shards)),
            }
        return self._write_manifest(place.files, files, info)

    def _write_shards(
        self,
        place: Workplace,
        split: str,
        pool: Workers[ShardTask, Shard],
        advance: Callable[[int], object],
    ) -> dict[str, Shard]:
        plan, names = self._plan.splits[split], self._shard_names[split]
        done = _finished_shards(place, names)
        self.kept_shards += len(done)
        advance(sum(len(shard.extents) for shard in done.values()))
        left = [number for number, name in enumerate(names) if name not in done]

        def task(number: int) -> ShardTask:
            path, samples = place.files / names[number], plan.shards[number]
            labels = plan.files.labels[samples].tolist()
            if self._plan.label_sets is not None:
                labels = list(map(self._plan.label_sets.classes_of, labels))
            return ShardTask(path, samples.tolist(), labels, plan.originals(number), self._encoding)

        for number, shard in zip(left, pool.map(map(task, left)), strict=True):
            done[names[number]] = shard
            if not shard.broken:  # Those are tried again, since the user may have mended them.
                with atomic_write(place.records / f"{names[number]}.json") as file:
                    file.write(json.dumps(shard).encode())
            advance(len(shard.extents))
        return {name: done[name] for name in names}

    def _write_index(self, path: Path, plan: SplitPlan, shards: dict[str, Shard]) -> Checksum:
        container = np.empty(len(plan.files), np.int32)
        extents = np.empty((len(plan.files), 2), np.int64)
        for number, (samples, shard) in enumerate(zip(plan.shards, shards.values(), strict=True)):
            container[samples], extents[samples] = number, np.reshape(shard.extents, (-1, 2))
        files = replace(plan.files, containers=list(shards), container=container, extents=extents)
        with atomic_write(path) as file:
            write_list(file, Listing(files, self._plan.classes))
        return checksum(path)

    def _write_manifest(
        self, folder: Path, files: dict[str, Checksum], info: Mapping[str, Any]
    ) -> Manifest:
        plan = self._plan
        has_groups = any(split.files.groups is not None for split in plan.splits.values())
        is_plain = plan.label_sets is None and not has_groups
        manifest = Manifest(
            format_version=PLAIN_VERSION if is_plain else FORMAT_VERSION,
            name=plan.name,
            classes=plan.classes,
            short_side=self._encoding.short_side,
            plan=self._digest,
            files=files,
            label_sets=None if plan.label_sets is None else plan.label_sets.as_lists(),
            val_is_test=plan.val_is_test,
        )
        for name, content in (
            (TIMM_INFO, {"name": plan.name, "splits": info}),
            (MANIFEST, manifest.model_dump()),
        ):
            with atomic_write(folder / name) as file:
                file.write(f"{json.dumps(content, indent=1)}\n".encode())
        return manifest


def _finished_shards(place: Workplace, names: list[str]) -> dict[str, Shard]:
    """Find the shards that an earlier try has recorded, and that are still of that size."""
    finished = {}
    for name in names:
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            shard = Shard(*json.loads((place.records / f"{name}.json").read_bytes()))
            if (place.files / name).stat().st_size == shard.size:
                finished[name] = shard
    return finished

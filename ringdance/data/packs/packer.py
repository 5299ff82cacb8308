"""Writing a pack: shards in parallel, each recorded when whole, and the manifest last."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ringdance.data.files.broken import refuse_over_budget
from ringdance.data.files.list_cache import Listing, write_list
from ringdance.data.files.listing import is_hidden
from ringdance.data.packs.manifest import (
    MANIFEST,
    UNFINISHED,
    Checksum,
    Manifest,
    checksum,
    index_name,
    is_pack,
    open_pack,
    read_manifest,
)
from ringdance.data.packs.plans import Plan, SplitPlan
from ringdance.data.packs.shards import Encoding, Shard, ShardTask, write_shard
from ringdance.data.workers import Workers, plain_job
from utils import RunError, UserError, atomic_write, try_lock

_TIMM_INFO = "_info.json"
_OWN_FILE = re.compile(r"\.?((train|val)(-\d{6}\.tar|\.index\.npz)|_info\.json)(\.partial)?")


class Packer:
    """Packs `plan` into `folder`. After `write`, `broken` has the causes by name."""

    def __init__(self, plan: Plan, folder: Path, encoding: Encoding) -> None:
        self.broken: dict[str, str] = {}
        self._plan, self._folder, self._encoding = plan, folder, encoding
        self._records = folder / UNFINISHED
        splits = [(s.files.digest(), list(map(len, s.shards))) for s in plan.splits.values()]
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
        try:
            with self._claimed(overwrite), Workers(plain_job(write_shard), workers) as pool:
                files: dict[str, Checksum] = {}
                info: dict[str, dict[str, Any]] = {}
                for split, plan in self._plan.splits.items():
                    shards = self._write_shards(split, plan, pool, advance)
                    broken = {name: why for s in shards.values() for name, why in s.broken.items()}
                    refuse_over_budget(broken, split, len(plan.files), max_broken)
                    self.broken |= broken
                    files |= {n: Checksum(bytes=s.size, sha256=s.sha256) for n, s in shards.items()}
                    files[index_name(split)] = self._write_index(split, plan, shards)
                    lengths = list(map(len, plan.shards))
                    info[split] = {"name": split, "num_samples": len(plan.files)}
                    info[split] |= {"filenames": list(shards), "shard_lengths": lengths}
                return self._finish(files, info)
        except OSError as error:
            raise RunError(
                f"{self._folder} cannot be written: {error.strerror or error}.\n"
                "Free some space or check the permissions, and run the same command again."
            ) from error

    @contextlib.contextmanager
    def _claimed(self, overwrite: bool) -> Iterator[None]:
        folder, marker = self._folder, self._records / self._digest
        if folder.is_file() or (
            folder.exists()
            and not is_pack(folder)
            and not all(is_hidden(entry.name) for entry in folder.iterdir())
        ):
            raise UserError(f"{folder} exists, and is no pack.\nName a new or an empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("ab") as lock:
            if not try_lock(lock):
                raise UserError(f"Another job is packing into {folder}.\nWait for it to end.")
            own = [file for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name)]
            if overwrite or not marker.exists():
                if own and not overwrite:
                    raise UserError(
                        f"{folder} holds a pack, or part of one, of other images or settings.\n"
                        "Name another folder, or replace it with --overwrite."
                    )
                shutil.rmtree(self._records, ignore_errors=True)
                self._records.mkdir()
                for file in (folder / MANIFEST, *own):
                    file.unlink(missing_ok=True)
                marker.touch()
            yield

    def _write_shards(
        self,
        split: str,
        plan: SplitPlan,
        pool: Workers[ShardTask, Shard],
        advance: Callable[[int], object],
    ) -> dict[str, Shard]:
        names = [f"{split}-{number:06d}.tar" for number in range(len(plan.shards))]
        done = {name: shard for name in names if (shard := self._recorded(name))}
        advance(sum(len(shard.extents) for shard in done.values()))
        left = [number for number, name in enumerate(names) if name not in done]

        def task(number: int) -> ShardTask:
            path, samples = self._folder / names[number], plan.shards[number]
            labels = plan.files.labels[samples].tolist()
            return ShardTask(path, samples.tolist(), labels, plan.originals(number), self._encoding)

        for number, shard in zip(left, pool.map(map(task, left)), strict=True):
            done[names[number]] = shard
            if not shard.broken:  # Those are tried again, since the user may have mended them.
                with atomic_write(self._records / f"{names[number]}.json") as file:
                    file.write(json.dumps(shard).encode())
            advance(len(shard.extents))
        return {name: done[name] for name in names}

    def _recorded(self, name: str) -> Shard | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            shard = Shard(*json.loads((self._records / f"{name}.json").read_bytes()))
            if (self._folder / name).stat().st_size == shard.size:
                return shard
        return None

    def _write_index(self, split: str, plan: SplitPlan, shards: dict[str, Shard]) -> Checksum:
        container = np.empty(len(plan.files), np.int32)
        extents = np.empty((len(plan.files), 2), np.int64)
        for number, (samples, shard) in enumerate(zip(plan.shards, shards.values(), strict=True)):
            container[samples], extents[samples] = number, np.reshape(shard.extents, (-1, 2))
        files = replace(plan.files, containers=list(shards), container=container, extents=extents)
        path = self._folder / index_name(split)
        with atomic_write(path) as file:
            write_list(file, Listing(files, self._plan.classes))
        return checksum(path)

    def _finish(self, files: dict[str, Checksum], info: Mapping[str, Any]) -> Manifest:
        plan = self._plan
        manifest = Manifest(
            name=plan.name,
            classes=plan.classes,
            short_side=self._encoding.short_side,
            plan=self._digest,
            files=files,
        )
        for name, content in (
            (_TIMM_INFO, {"name": plan.name, "splits": info}),
            (MANIFEST, manifest.model_dump()),
        ):
            with atomic_write(self._folder / name) as file:
                file.write(f"{json.dumps(content, indent=1)}\n".encode())
        shutil.rmtree(self._records)
        return manifest

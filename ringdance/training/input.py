"""From rank 0's data to each rank's batches: sharing it, and choosing how it is loaded."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import torch

from ringdance.config.settings import Invocation, Settings
from ringdance.data.batches import Batches
from ringdance.data.files.file_list import FileData
from ringdance.data.images import ImageData, broadcast_data
from ringdance.data.loaders.loader import Engine, Loader
from ringdance.data.loaders.shared_batches import SharedBatches
from ringdance.data.order import BatchPlan
from ringdance.data.packs.manifest import read_manifest
from ringdance.data.packs.preload import copy_folder, preload
from ringdance.data.pixels.views import Rendering
from ringdance.data.sizes import SizeSchedule
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Augmentation, Preprocessor
from ringdance.data.transforms.mixing import Mixing
from ringdance.data.uploads import Uploader
from ringdance.parallel import Group
from ringdance.runtime import cpu
from ringdance.runtime.activities import PREPARING_DATA, during
from ringdance.runtime.failures import fail_together, from_first_rank
from ringdance.runtime.precision import weight_type
from ringdance.training.memory_needs import refuse_oversized_batches
from ringdance.training.plan import RunPlan
from ringdance.training.run_data import source_of
from ringdance.utils import UserError, printable

_MOST_DEFAULT_WORKERS = 32
# Training on a CPU takes some thirty times as long as decoding.
_CPU_CORES_PER_WORKER = 8
_FILES_COMPARED = 8


@during(PREPARING_DATA)
def share_data(data: Data | None, settings: Settings, call: Invocation, group: Group) -> Data:
    """Images in memory reach every rank. Of files, each rank gets the list and reads for itself."""
    copy = _preload(settings, call, group) if call.preload and not call.dry_run else None
    if not group.broadcast_object(isinstance(data, FileData)):
        assert not isinstance(data, FileData)
        return broadcast_data(data, group)
    assert not isinstance(data, ImageData)
    files: FileData = group.broadcast_object(data)
    if copy:
        train, val = (replace(split, root=str(copy)) for split in (files.train, files.val))
        files = replace(files, train=train, val=val)
    _compare_files(files, group)
    return files


def _preload(settings: Settings, call: Invocation, group: Group) -> Path:
    pack = from_first_rank(group, lambda: source_of(settings, call).pack)
    assert pack and call.preload
    manifest = from_first_rank(group, lambda: read_manifest(pack))
    home = Path(os.path.expandvars(call.preload)).absolute()  # It may differ from node to node.
    places = group.allgather_object((socket.gethostname(), home))
    with fail_together(group):
        if places.index(places[group.rank]) == group.rank:
            preload(pack, manifest, home)
    return copy_folder(manifest, home)


def _compare_files(files: FileData, group: Group) -> None:
    paths = [at.path for split in (files.train, files.val) for at in split.spread(_FILES_COMPARED)]
    sizes = [os.path.getsize(path) if os.path.exists(path) else None for path in paths]
    first_ranks = group.broadcast_object(sizes)
    with fail_together(group):
        for path, own, expected in zip(paths, sizes, first_ranks, strict=True):
            if own != expected:
                problem = "is missing" if own is None else "differs from that of rank 0"
                raise UserError(
                    f"{printable(path)} {problem}.\n"
                    "Each rank reads the images itself: give all hosts the same data at this path."
                )


def train_sizes(settings: Settings) -> SizeSchedule:
    final = settings.train_size or settings.image_size
    growth = settings.growth_epochs or (0, 0.75 * settings.epochs)
    return SizeSchedule(settings.start_size or final, final, *growth)


@during(PREPARING_DATA)
def make_batches(
    start: RunPlan, data: Data, call: Invocation, group: Group, device: torch.device
) -> Batches:
    settings, steps = start.resolved.settings, start.preprocessing
    plan = BatchPlan(settings.global_batch_size, settings.batch_size, group.size)
    sizes, loader = train_sizes(settings), None
    with fail_together(group):
        if not call.dry_run:  # That makes no batch, and may be a rehearsal on a smaller machine.
            refuse_oversized_batches(settings, call, len(data.val), group, device)
    uploader = Uploader(device)
    rendering = Rendering(
        steps.resize or steps.image_size,
        steps.image_size,
        steps.interpolation,
        settings.min_crop_area,
        settings.trivial_augment,
        source_of(settings, call).decoding,
    )
    if isinstance(data, ImageData) and (data.name == "synthetic" or rendering.is_plain):
        data = data.to(device)
    else:
        share = 0 if call.evaluate else -(-plan.global_size // group.size)
        shapes = [
            (share, sizes.final),
            (min(settings.val_batch_size, len(data.val)), rendering.crop),
        ]
        workers = _worker_count(call.workers, group, device)
        uses_dali = call.loader == "dali" and isinstance(data, FileData)
        with fail_together(group):
            engine = _engine(uses_dali, rendering, workers, shapes, device, uploader)
        loader = Loader(data, rendering, engine, device, uploader)
    return Batches(
        data=data,
        plan=plan,
        rank=group.rank,
        seed=settings.seed,
        augmentation=Augmentation(settings.crop_padding, settings.padding_mode, settings.flip),
        preprocess=Preprocessor(steps, weight_type(settings.precision), device),
        val_batch_size=settings.val_batch_size,
        loader=loader,
        mixing=Mixing(
            settings.erase_prob, settings.mixup_alpha, settings.cutmix_alpha, settings.cutout
        ),
        repeats=settings.repeats,
        train_sizes=sizes,
        uploader=uploader,
    )


def _engine(
    uses_dali: bool,
    rendering: Rendering,
    workers: int,
    shapes: list[tuple[int, int]],
    device: torch.device,
    uploader: Uploader,
) -> Engine:
    """`shapes` are the count and the side of the largest batches."""
    if uses_dali:
        from ringdance.data.loaders.dali import DaliBatches

        return DaliBatches(rendering, max(1, workers), max(count for count, _ in shapes), device)
    batch_bytes = max(count * side * side * 3 for count, side in shapes)
    return SharedBatches(rendering, workers, batch_bytes, device, uploader)


def _worker_count(typed: int | None, group: Group, device: torch.device) -> int:
    host, own = socket.gethostname(), cpu.allowed_cpus()
    neighbours = [cpus for name, cpus in group.allgather_object((host, own)) if name == host]
    share = cpu.fair_threads(own, neighbours, cpu.cgroup_quota())
    return default_workers(share, device) if typed is None else typed


def default_workers(cpus: int, device: torch.device) -> int:
    """For a rank that has `cpus` to itself. One of them drives the GPU."""
    wanted = max(1, cpus - 1) if device.type == "cuda" else cpus // _CPU_CORES_PER_WORKER
    return min(wanted, _MOST_DEFAULT_WORKERS)

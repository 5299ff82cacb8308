"""From rank 0's data to each rank's batches: sharing it, and choosing how it is loaded."""

import contextlib
import math
import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from ringdance.config.settings import Invocation, Settings
from ringdance.data.batches import Batches
from ringdance.data.files.file_list import FileData
from ringdance.data.images import ImageData, fill_outline
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Engine, Loader
from ringdance.data.loaders.shared_batches import SharedBatches
from ringdance.data.order import BatchPlan
from ringdance.data.own.augmentation import OwnAugmentation
from ringdance.data.own.dataset_data import DatasetData
from ringdance.data.own.rand_augment import rand_augment
from ringdance.data.packs.manifest import read_manifest
from ringdance.data.packs.preload import copy_folder, preload
from ringdance.data.pixels.views import Rendering
from ringdance.data.seeding import keeping_random_state
from ringdance.data.sizes import SizeSchedule
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Augmentation, Preprocessor
from ringdance.data.transforms.jitter import Jitter
from ringdance.data.transforms.mixing import Mixing
from ringdance.data.uploads import Uploader
from ringdance.parallel import Group
from ringdance.runtime import cpu
from ringdance.runtime.activities import PREPARING_DATA, during
from ringdance.runtime.failures import fail_together, from_first_rank
from ringdance.runtime.precision import weight_type
from ringdance.training.own_data import share_datasets
from ringdance.training.plan import RunPlan
from ringdance.training.preflight.memory_needs import refuse_oversized_batches
from ringdance.training.run_data import source_of
from ringdance.utils import UserError, printable

_MOST_DEFAULT_WORKERS = 32
# Training on a CPU takes some thirty times as long as decoding.
_CPU_CORES_PER_WORKER = 8
_FILES_COMPARED = 8


@during(PREPARING_DATA)
def share_data(data: Data | None, settings: Settings, call: Invocation, group: Group) -> Data:
    """Give every rank the data that rank 0 has. All ranks call it.

    Images in memory travel whole. Of files, each rank gets the list and reads for itself. Of a
    user's `Dataset`, each rank has its own.
    """
    copy = _preload(settings, call, group) if call.preload and not call.dry_run else None
    outline = group.broadcast_object(_outline(data))
    if isinstance(outline, ImageData):
        return fill_outline(cast(ImageData | None, data), outline, group)
    if isinstance(outline, DatasetData):
        source = source_of(settings, call)
        return share_datasets(cast(DatasetData | None, data), outline, source, group)
    files = cast(FileData, outline)
    if copy:
        splits = (files.train, files.val, files.test)
        train, val, test = (replace(split, root=str(copy)) for split in splits)
        files = replace(files, train=train, val=val, test=test)
    _compare_files(files, group)
    return files


def _outline(data: Data | None) -> Data | None:
    """The part of the data that is small enough to be pickled, and sure to allow it."""
    if isinstance(data, ImageData):
        return data.to(torch.device("meta"))
    if isinstance(data, DatasetData):
        return data.with_datasets_of(None)
    return data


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
    splits = (files.train, files.val, files.test)
    paths = [at.path for split in splits for at in split.spread(_FILES_COMPARED)]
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
    """Return the height of the training images over the run."""
    final = settings.train_size or settings.image_size
    grow_from, grow_until = settings.growth_epochs or (0, 0.75 * settings.epochs)
    return SizeSchedule(
        settings.start_size or final, final, grow_from, grow_until, settings.size_step
    )


@during(PREPARING_DATA)
def make_batches(
    start: RunPlan, data: Data, call: Invocation, group: Group, device: torch.device
) -> Batches:
    """Make this rank's batches, and start its loader's workers. All ranks call it."""
    settings, steps = start.settings, start.preprocessing
    plan = BatchPlan(settings.global_batch_size, settings.batch_size, group.size)
    with fail_together(group):
        if not call.dry_run:  # That makes no batch, and may be a rehearsal on a smaller machine.
            refuse_oversized_batches(
                settings, call, len(data.val), group, device, data.tensor_shape
            )
        rendering = _rendering(start, call)
    uploader, loader = Uploader(device), None
    # --evaluate calls no augmentation, but must resize in the same way as the run's validation.
    is_plain = rendering.is_plain and not settings.has_augment_function
    if isinstance(data, ImageData) and (data.name == "synthetic" or is_plain):
        data = data.to(device)
    else:
        workers = _worker_count(call.workers, group, device)
        # If another rank fails, this rank's workers must end too.
        with contextlib.ExitStack() as on_failure:
            with fail_together(group):
                loader = _loader(data, rendering, workers, settings, call, group, device, uploader)
                on_failure.callback(loader.close)
                _try_augmentation(rendering, loader)
            on_failure.pop_all()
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
        train_sizes=train_sizes(settings),
        uploader=uploader,
        balanced=settings.class_balance == "sampler",
        jitter=Jitter(settings.brightness_jitter, settings.contrast_jitter),
    )


def _rendering(start: RunPlan, call: Invocation) -> Rendering:
    settings, steps = start.settings, start.preprocessing
    augment = None
    if settings.augment and not call.evaluate:
        augment = OwnAugmentation.named(settings.augment)
    if settings.rand_augment and not call.evaluate:
        augment = rand_augment(settings.rand_augment, steps.mean, steps.interpolation, augment)
    return replace(
        steps.rendering(settings.max_pixels),
        min_crop_area=settings.min_crop_area,
        warp=settings.warp,
        trivial_augment=settings.trivial_augment,
        augment=augment,
    )


def _loader(
    data: Data,
    rendering: Rendering,
    workers: int,
    settings: Settings,
    call: Invocation,
    group: Group,
    device: torch.device,
    uploader: Uploader,
) -> Loader | DatasetLoader:
    train_count = 0 if call.evaluate else math.ceil(settings.global_batch_size / group.size)
    unaugmented = (
        [data.val, data.test] if settings.probe == "off" else [data.train, data.val, data.test]
    )
    val_count = min(settings.val_batch_size, max(map(len, unaugmented)))
    largest_batches = [(train_count, train_sizes(settings).final), (val_count, rendering.crop)]
    if isinstance(data, DatasetData):
        dtype = weight_type(settings.precision)
        return DatasetLoader(data, rendering, workers, largest_batches, dtype, device, uploader)
    assert isinstance(data, ImageData | FileData)
    engine: Engine
    if call.loader == "dali" and isinstance(data, FileData):
        from ringdance.data.loaders.dali import DaliBatches

        engine = DaliBatches(rendering, max(1, workers), max(train_count, val_count), device)
    else:
        batch_bytes = max(
            count * math.prod(rendering.image_shape(height)) for count, height in largest_batches
        )
        engine = SharedBatches(rendering, workers, batch_bytes, device, uploader)
    return Loader(data, rendering, engine, device, uploader)


def _try_augmentation(rendering: Rendering, loader: Loader | DatasetLoader) -> None:
    """Call a user's augmentation once, so that a faulty one fails before anything is written."""
    if rendering.augment:
        with keeping_random_state():
            rendering.augment(loader.first_images(1)[0].cpu().numpy(), 0)


def _worker_count(typed: int | None, group: Group, device: torch.device) -> int:
    host, own = socket.gethostname(), cpu.allowed_cpus()
    neighbours = [cpus for name, cpus in group.allgather_object((host, own)) if name == host]
    share = cpu.fair_threads(own, neighbours, cpu.cgroup_quota())
    return default_workers(share, device) if typed is None else typed


def default_workers(cpus: int, device: torch.device) -> int:
    """For a rank that has `cpus` to itself. One of them drives the GPU."""
    wanted = max(1, cpus - 1) if device.type == "cuda" else cpus // _CPU_CORES_PER_WORKER
    return min(wanted, _MOST_DEFAULT_WORKERS)

"""The peers on a GPU: a tuned PyTorch loop, under DDP or under Horovod's DistributedOptimizer.

torchrun --nproc-per-node 2 -m benchmarks.peers ddp [--data FOLDERS]
horovodrun -np 2 python -m benchmarks.peers horovod [--data FOLDERS]

Without --data it trains on noise that lies on the device. Both get the same loop and loader, but
DistributedOptimizer refuses channels-last weights. Horovod's own settings are its defaults.
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.photographs import image_folder
from parallel import SoloGroup
from ringdance.bench.timing import clock
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD
from ringdance.runtime.gpu_sharing import pose_as_separate_hosts
from utils import say


class TunedTrainer:
    """It has all the usual tuning, and does not wait for the device."""

    def __init__(
        self,
        arch: str,
        classes: int,
        device: torch.device,
        layout: torch.memory_format = torch.channels_last,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        self._device = device
        self.model = torchvision.models.get_model(arch, num_classes=classes)
        self.model.to(device, memory_format=layout)
        self.optimizer: Any = torch.optim.SGD(
            self.model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True
        )
        statistics = 255 * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)
        self._mean, self._std = statistics[..., None, None]

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """`images` are bytes (N x 3 x S x S). Returns the loss."""
        device = self._device
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = self.model(images.float().sub_(self._mean).div_(self._std))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def _take_device(kind: str, rank: int, ranks: int) -> torch.device:
    """All ranks are on one host. With too few GPUs they share, as under --share-gpu."""
    if kind == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() < ranks:
        alone = SoloGroup()
        alone.rank = rank
        pose_as_separate_hosts(alone)
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _batches(
    options: argparse.Namespace, rank: int, ranks: int, device: torch.device
) -> Iterable[tuple[Tensor, Tensor]]:
    if options.data is None:
        shape = (options.batch_size, 3, 224, 224)
        images = torch.randint(256, shape, dtype=torch.uint8, device=device)
        labels = torch.randint(options.classes, shape[:1], device=device)
        return itertools.repeat((images, labels))
    folders = image_folder(options.data, as_bytes=True)
    return DataLoader(
        folders,
        options.batch_size,
        sampler=DistributedSampler(folders, ranks, rank),
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
        drop_last=True,
        # Forking a rank can crash MPI. Horovod's own example does the same.
        multiprocessing_context="forkserver" if options.engine == "horovod" else "fork",
    )


def _time_rounds(
    trainer: TunedTrainer, options: argparse.Namespace, rank: int, ranks: int, device: torch.device
) -> None:
    if options.compile:
        trainer.model = torch.compile(trainer.model)
    batches = iter(_batches(options, rank, ranks, device))
    began = time.perf_counter()
    for number in range(1 + options.rounds):
        for _ in range(options.steps):
            trainer.step(*next(batches))
        ended = clock(device)
        if number > 0 and rank == 0:  # The first round warms up.
            images = options.steps * options.batch_size * ranks
            say(f"images_per_second={images / (ended - began):.2f}")
        began = ended


def _under_ddp(options: argparse.Namespace) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = _take_device(options.device, rank, ranks)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    trainer = TunedTrainer(options.arch, options.classes, device)
    if ranks > 1:  # One rank is faster without.
        trainer.model = nn.parallel.DistributedDataParallel(
            trainer.model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    _time_rounds(trainer, options, rank, ranks, device)
    dist.destroy_process_group()


def _under_horovod(options: argparse.Namespace) -> None:
    import horovod.torch as hvd

    hvd.init()
    device = _take_device(options.device, hvd.rank(), hvd.size())
    trainer = TunedTrainer(options.arch, options.classes, device, torch.contiguous_format)
    named = trainer.model.named_parameters()
    trainer.optimizer = hvd.DistributedOptimizer(trainer.optimizer, named)
    hvd.broadcast_parameters(trainer.model.state_dict(), root_rank=0)
    _time_rounds(trainer, options, hvd.rank(), hvd.size(), device)
    hvd.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["ddp", "horovod"])
    parser.add_argument("--data", type=Path, help="has train/, with enough images for all rounds")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--arch", default="resnet50")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256, help="per rank")
    parser.add_argument("--workers", type=int, default=8, help="per rank")
    parser.add_argument("--steps", type=int, default=45, help="in a round")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that warms up")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    if options.engine == "ddp":
        _under_ddp(options)
    else:
        _under_horovod(options)


if __name__ == "__main__":
    main()

"""The peer: a ResNet as the tutorials of Horovod and DDP write it, or with DDP also tuned.

horovodrun -np 2 python benchmarks/stock.py horovod --data data
torchrun --nproc-per-node 2 benchmarks/stock.py ddp --data data [--tuned --precision bf16 --compile]

resnet18 trains on CIFAR. resnet50 takes noise of 224 pixels, as in Horovod's own benchmark.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from torchvision import transforms

from ringdance.data.images import ImageData
from ringdance.data.readers.sources import Source, load_data

WARMUP_STEPS = 3
# A part of the set is enough for timing, and keeps the peer's memory low.
_KEPT_IMAGES = 10_000


class Pictures(Dataset):
    def __init__(self, path: Path) -> None:
        data = load_data(Source(path))
        assert isinstance(data, ImageData)
        self._images = data.train.images[:_KEPT_IMAGES].numpy().copy()
        self._labels = data.train.labels[:_KEPT_IMAGES].tolist()
        steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
        steps += [transforms.ToTensor(), transforms.Normalize(data.mean, data.std)]
        self._transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._transform(Image.fromarray(self._images[index])), self._labels[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["horovod", "ddp"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--arch", choices=["resnet18", "resnet50"], default="resnet18")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tuned", action="store_true", help="channels-last, fused SGD, lean DDP")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(1)
    pictures: Dataset
    if options.arch == "resnet50":
        network, rate = torchvision.models.resnet50(), 0.001
        noise = torch.randn(3, 224, 224).expand(_KEPT_IMAGES, -1, -1, -1)
        pictures = TensorDataset(noise, torch.randint(1000, (_KEPT_IMAGES,)))
    else:
        pictures, rate = Pictures(options.data), 0.05
        network = torchvision.models.resnet18(num_classes=10)
        network.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    layout = torch.channels_last if options.tuned else torch.contiguous_format
    network.to(memory_format=layout)
    optimizer = torch.optim.SGD(
        network.parameters(), rate, momentum=0.9, weight_decay=5e-4, fused=options.tuned or None
    )
    if options.engine == "ddp":
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        network = nn.parallel.DistributedDataParallel(
            network, broadcast_buffers=not options.tuned, gradient_as_bucket_view=options.tuned
        )
    else:
        import horovod.torch as hvd

        hvd.init()
        rank, ranks = hvd.rank(), hvd.size()
        optimizer = hvd.DistributedOptimizer(optimizer, network.named_parameters())
        hvd.broadcast_parameters(network.state_dict(), root_rank=0)

    if options.compile:
        network = torch.compile(network)
    sampler: DistributedSampler = DistributedSampler(pictures, ranks, rank)
    loader = DataLoader(pictures, options.batch_size, sampler=sampler)
    durations, began = [], time.perf_counter()
    for images, labels in itertools.islice(loader, WARMUP_STEPS + options.steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16"):
            loss = nn.functional.cross_entropy(network(images.to(memory_format=layout)), labels)
        loss.backward()
        optimizer.step()
        durations.append(time.perf_counter() - began)
        began += durations[-1]
    if rank == 0:
        rate = ranks * options.batch_size / statistics.median(durations[WARMUP_STEPS:])
        print(f"images_per_second={rate:.2f}")


if __name__ == "__main__":
    main()

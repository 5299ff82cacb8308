"""One rank of benchmarks/sharded_head.py: steps of a classifier alone, in one of several ways."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

FEATURES, BATCH, WARMUP_STEPS = 2048, 32, 2
Step = Callable[[Tensor, Tensor], None]


def _sgd(head: nn.Module, fused: bool | None = None) -> torch.optim.SGD:
    return torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4, fused=fused)


def ringdance(classes: int, with_margin: bool = False) -> tuple[int, Step]:
    """As in the trainer, with its top-1 and its check for overflow."""
    from parallel import ArcFace, ShardedLinear
    from parallel.horovod_group import start_horovod
    from ringdance.kernels.head import KernelProducts
    from ringdance.runtime.cpu import keep_freed_memory
    from ringdance.runtime.device import take_hardware

    group = start_horovod()
    take_hardware("cpu", group)
    keep_freed_memory()
    head = ShardedLinear(FEATURES, classes, group, margin=ArcFace() if with_margin else None)
    head.products = KernelProducts()
    optimizer = _sgd(head)

    def step(features: Tensor, labels: Tensor) -> None:
        head(features).cross_entropy(labels).backward()
        head.gradient_norm(exact=False)
        head.step(optimizer)

    return group.rank, step


def torchshard(classes: int, fused: bool | None = None) -> tuple[int, Step]:
    """As in its ImageNet example, but without the gathering of all logits for the accuracy."""
    import torchshard as ts

    dist.init_process_group("gloo")
    ts.distributed.init_process_group(group_size=dist.get_world_size())
    head = ts.nn.ParallelLinear(FEATURES, classes, dim=1)
    optimizer = _sgd(head, fused)

    def step(features: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        features, labels = (ts.distributed.gather(part, dim=0) for part in (features, labels))
        ts.nn.functional.parallel_cross_entropy(head(features), labels).backward()
        optimizer.step()

    return dist.get_rank(), step


def replicated(classes: int) -> tuple[int, Step]:
    dist.init_process_group("gloo")
    dense = nn.Linear(FEATURES, classes)
    head = nn.parallel.DistributedDataParallel(dense, gradient_as_bucket_view=True)
    optimizer = _sgd(head)

    def step(features: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(head(features), labels).backward()
        optimizer.step()

    return dist.get_rank(), step


CONTENDERS: dict[str, Callable[[int], tuple[int, Step]]] = {
    "ringdance": ringdance,
    "ringdance-arcface": partial(ringdance, with_margin=True),
    "TorchShard-tuned": partial(torchshard, fused=True),
    "TorchShard": torchshard,
    "replicated": replicated,
}


def main() -> None:
    name, classes, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    rank, step = CONTENDERS[name](classes)
    torch.manual_seed(rank)
    seconds = []
    for _ in range(WARMUP_STEPS + steps):
        features = torch.randn(BATCH, FEATURES, requires_grad=True)
        labels, began = torch.randint(classes, (BATCH,)), time.perf_counter()
        step(features, labels)
        seconds.append(time.perf_counter() - began)
        assert features.grad is not None
    if rank == 0:
        print(f"seconds={json.dumps(seconds[WARMUP_STEPS:])}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

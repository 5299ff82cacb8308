"""What each rank of benchmarks.slow_link runs. The first prints the seconds per step, as JSON."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F

import models
from parallel import Group, SoloGroup, TorchGroup
from parallel.horovod_group import start_horovod
from parallel.mpi_progress import Transfer
from ringdance.config.flags import parse_flags
from ringdance.runtime.cpu import keep_freed_memory
from ringdance.strategies.own_weights import OwnWeightsStrategy
from ringdance.training.run import run
from ringdance.training.step import StepOutcome, TrainStep
from ringdance.training.trainer import Trainer
from utils import chunks

_WARMUP_STEPS = 2
_STRAGGLING_SHARE = 0.25
Seconds = dict[str, float]


class Clock:
    """Times a rank's steps, for each delay in turn. The same steps are delayed in every run."""

    def __init__(self, rank: int, options: argparse.Namespace) -> None:
        self._chance, self._delays = random.Random(rank), options.delays
        self._span = _WARMUP_STEPS + options.steps
        self._ends: list[float] = []
        self.steps = self._span * len(options.delays)

    def time(self, step: Callable[[], Any]) -> Any:
        if self._chance.random() < _STRAGGLING_SHARE:
            time.sleep(self._delays[len(self._ends) // self._span])
        outcome = step()
        self._ends.append(time.perf_counter())
        return outcome

    def results(self, name: str, gather: Callable[[float], list[float]]) -> Seconds:
        """The ranks' mean. Ranks that wait for each other all have the slowest one's pace."""
        spans = (ends[_WARMUP_STEPS - 1 :] for ends in chunks(self._ends, self._span))
        paces = ((ends[-1] - ends[0]) / (len(ends) - 1) for ends in spans)
        return {
            f"{name}|{delay}": statistics.mean(gather(pace))
            for delay, pace in zip(self._delays, paces, strict=True)
        }


def _train(
    options: argparse.Namespace, flags: str, group: Group, clock: Clock, meet: Callable[[], object]
) -> None:
    step = TrainStep.step
    strategies: list[TrainStep] = []

    def timed_step(strategy: TrainStep, *arguments: Any) -> StepOutcome:
        if not strategies:
            strategies.append(strategy)
            meet()
        return clock.time(lambda: step(strategy, *arguments))

    common = f"--dataset demo -a {options.arch} -b {options.batch_size} --device cpu {flags}"
    common += " --cpu-kernels off"  # The peer has torch's layers, and this compares the exchange.
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(TrainStep, "step", timed_step),
        patch.object(Trainer, "save"),  # It is not timed, and is long on a slow link.
    ):
        run(
            parse_flags([*common.split(), f"--stop-after-steps={clock.steps}", "--out", out]), group
        )
    if isinstance(exchange := strategies[0].strategy, OwnWeightsStrategy):
        exchange.weights.settle()


def _end_of_epoch(options: argparse.Namespace, group: Group) -> Seconds:
    """Under gossip: from the last step, through validation, until the checkpoint is written."""
    times: list[float] = []
    train_epoch, save = Trainer.train_epoch, Trainer.save

    def timed_epoch(trainer: Trainer) -> bool:
        is_trained = train_epoch(trainer)
        times.append(time.perf_counter())
        return is_trained

    def timed_save(trainer: Trainer) -> None:
        if trainer.progress.step:
            save(trainer)
            times.append(time.perf_counter())

    flags = f"--dataset synthetic --synthetic-samples {options.batch_size * group.size} --epochs 1"
    flags += f" --image-size 32 --num-classes 10 -a {options.arch} -b {options.batch_size}"
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(Trainer, "train_epoch", timed_epoch),
        patch.object(Trainer, "save", timed_save),
    ):
        run(parse_flags([*flags.split(), "--device=cpu", "--strategy=gossip", "--out", out]), group)
    return {"epoch end": times[1] - times[0]}


def _bare_exchange(options: argparse.Namespace, group: Group, is_swap: bool) -> Seconds:
    """Of the whole model, with nothing else to do."""
    count = sum(p.numel() for p in models.create_model(options.arch, 10).parameters())
    sent, received = torch.zeros(count), torch.zeros(count)
    group.barrier()
    began = time.perf_counter()
    (group.start_swap(sent, received, group.rank ^ 1) if is_swap else group.start_sum_(sent, "a"))()
    seconds = max(group.allgather_object(time.perf_counter() - began))
    return {"bare swap" if is_swap else "bare sum": seconds}


def _ringdance(options: argparse.Namespace) -> Seconds | None:
    is_gossip, is_local = ("gossip" in options.flags[0]), ("local" in options.flags[0])
    group = start_horovod(sums_gradients=not (is_gossip or is_local))  # As main_horovod.py does.
    results = {} if is_local else _bare_exchange(options, group, is_gossip)
    if is_gossip:
        results |= _end_of_epoch(options, group)
    for flags in options.flags:
        _train(options, flags, group, clock := Clock(group.rank, options), group.barrier)
        results |= clock.results(flags, group.allgather_object)
    group.close()
    return results if group.rank == 0 else None


def _alone(options: argparse.Namespace) -> Seconds | None:
    """Independent trainers. MPI only starts them together, and collects the times."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    _train(options, "", SoloGroup(), clock := Clock(world.rank, options), world.Barrier)
    Transfer(lambda: [world.Ibarrier()]).wait()  # Without spinning, while the others are timed.
    results = clock.results("alone", world.allgather)
    return results if world.rank == 0 else None


def _train_decent(options: argparse.Namespace, bucket_mb: int, clock: Clock) -> None:
    """With our network, layout, optimizer and allocator, and with no data to load."""
    from decent_dp.ddp import DecentralizedDataParallel

    network = models.create_model(options.arch, 10)
    model = DecentralizedDataParallel(
        network.to(memory_format=torch.channels_last),  # type: ignore[call-overload]
        lambda named: torch.optim.SGD(named, 0.01, 0.9, weight_decay=5e-4, fused=True),
        topology="one-peer-exp",
        bucket_size_in_mb=bucket_mb,
    )
    images = torch.randn(options.batch_size, 32, 32, 3).movedim(3, 1)
    labels = torch.randint(10, (options.batch_size,))
    dist.barrier()
    for _ in range(clock.steps):
        clock.time(lambda: F.cross_entropy(model(images), labels).backward())
    model.global_avg()  # It waits for what is in flight.


def _decent(options: argparse.Namespace) -> Seconds | None:
    keep_freed_memory()
    dist.init_process_group("gloo")
    group = TorchGroup()
    results: Seconds = {}
    for bucket_mb in options.flags:
        _train_decent(options, int(bucket_mb), clock := Clock(group.rank, options))
        results |= clock.results(bucket_mb, group.allgather_object)
    group.close()
    return results if group.rank == 0 else None


def main() -> None:
    options = argparse.Namespace(**json.loads(sys.argv[1]))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    work = {"ringdance": _ringdance, "alone": _alone, "decent-dp": _decent}[options.trainer]
    if results := work(options):
        print(f"results={json.dumps(results)}", flush=True)


if __name__ == "__main__":
    main()

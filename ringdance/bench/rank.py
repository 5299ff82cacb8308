"""The script that the launcher starts on each rank for one measurement.

Rank 0 prints the result, so the hosts need no shared disk.
"""

import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ringdance.bench.launching import MARK
from ringdance.bench.timing import allreduce_seconds, clock, wire_seconds
from ringdance.config.flags import parse_flags
from ringdance.config.launcher import launcher_size
from ringdance.config.settings import Overrides, Stopping, pick
from ringdance.data.batches import Batch
from ringdance.parallel import Group, SoloGroup
from ringdance.runtime.cpu import peak_resident_mib
from ringdance.runtime.failures import report_unconnected
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.joining import join_as_launched, join_torch
from ringdance.runtime.supervisor import Join, supervised
from ringdance.training.run import open_trainer
from ringdance.training.step import TrainStep
from ringdance.training.summary import versions
from ringdance.training.trainer import Trainer
from ringdance.utils import RunError, write_line

WARMUP_STEPS = 3
_MESSAGE_BYTES = (2**10, 2**16, 2**20, 2**23)
_MESSAGE_REPEATS = 9
_LEARNING_RATE = 1e-6  # A step's time does not depend on it, and this one cannot diverge.


def _endless(trainer: Trainer) -> Iterator[Batch]:
    """Yield batches for ever, from the run's last epoch on, where images have their final size."""
    epochs = itertools.count(trainer.settings.epochs - 1)
    return HEARTBEAT.beating(batch for epoch in epochs for batch in trainer.batches.train(epoch, 0))


def _time_steps(
    trainer: Trainer, batches: Iterator[Batch], step: Callable[[Batch], object], count: int
) -> tuple[float, float]:
    """Return the mean seconds of a step, and of its wait for data."""
    waits: list[float] = []

    def timed() -> Iterator[Batch]:
        while True:
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            yield batch

    prefetched = trainer.step.prefetching(timed())
    for batch in itertools.islice(prefetched, WARMUP_STEPS):
        step(batch)
    trainer.group.barrier()
    waits.clear()
    began = clock(trainer.step.device)
    for batch in itertools.islice(prefetched, count):
        step(batch)
    return (clock(trainer.step.device) - began) / count, sum(waits) / count


def _compute_seconds(trainer: Trainer, batch: Batch, count: int) -> float:
    """Time a step without communication or loading: each rank trains alone on one batch.

    All ranks do so at once, so they compete for the host as they do in training.
    """
    plain = {"strategy": "allreduce", "step_in_backward": False, "use_adasum": False}
    settings = trainer.settings.model_copy(update=plain)
    alone = TrainStep(trainer.step.model, settings, SoloGroup(), loss=trainer.step.loss)
    alone.steps_taken = trainer.step.steps_taken
    step = functools.partial(alone.step, rate=_LEARNING_RATE)
    same_batch = HEARTBEAT.beating(itertools.repeat(batch))
    seconds, _ = _time_steps(trainer, same_batch, step, count)
    return seconds


def _peak_mib(device: torch.device) -> dict[str, float]:
    peaks = {"peak_host_mib": peak_resident_mib()}
    if device.type == "cuda":
        peaks["peak_gpu_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
    return peaks


def measure_training(trainer: Trainer, count: int) -> dict[str, Any]:
    """Time `count` training steps and bare allreduces, and return the slowest rank's figures.

    A step's time is split into waiting for data, computing and communicating. All ranks must
    call it.
    """
    train_step, group = trainer.step, trainer.group
    batches = _endless(trainer)
    # Time the end of the run, where PowerSGD compresses and a whitening layer's bias is frozen.
    train_step.steps_taken = trainer.settings.epochs * trainer.plan.progress.steps_per_epoch
    take_step = functools.partial(train_step.step, rate=_LEARNING_RATE)
    step_seconds, data_seconds = _time_steps(trainer, batches, take_step, count)
    peaks = _peak_mib(train_step.device)
    with train_step.pooled_model():  # It ends any exchange that is in flight.
        pass
    if group.size > 1:
        alone_seconds = _compute_seconds(trainer, next(batches), count)
    else:
        alone_seconds = step_seconds - data_seconds
    own = {"step": step_seconds, "data": data_seconds, "compute": alone_seconds} | peaks
    everyone = group.allgather_object(own)
    slowest = {name: max(figures[name] for figures in everyone) for name in own}
    compute = min(slowest["compute"], slowest["step"] - slowest["data"])
    message_sizes = _MESSAGE_BYTES if group.size > 1 else ()
    return {
        "images_per_second": trainer.settings.global_batch_size / slowest["step"],
        "step_seconds": slowest["step"],
        "data_seconds": slowest["data"],
        "compute_seconds": compute,
        "communication_seconds": max(0.0, slowest["step"] - slowest["data"] - compute),
        **{name: slowest[name] for name in peaks},
        "gradient_bytes": sum(p.nbytes for p in train_step.strategy.parameters),
        "wire_seconds": wire_seconds(group, _MESSAGE_REPEATS),
        "allreduce_seconds": [
            (size, allreduce_seconds(group, train_step.device, size, _MESSAGE_REPEATS))
            for size in message_sizes
        ],
    }


def measure_input(trainer: Trainer, count: int) -> dict[str, Any]:
    """Time the loading of `count` batches, without training on them."""
    seconds, _ = _time_steps(trainer, _endless(trainer), lambda batch: None, count)
    return {
        "images_per_second": trainer.settings.global_batch_size / seconds,
        "uses_workers": trainer.batches.loader is not None,
    }


def measure(group: Group, what: str, count: int, flags: Overrides) -> None:
    """Set up the run that `flags` describe, time it, and print the result on rank 0.

    `what` is "training" or "input". All ranks must call it.
    """
    with open_trainer(flags, group) as trainer, HEARTBEAT.doing("timing", patient=True):
        if what == "input":
            result = measure_input(trainer, count)
        else:
            result = measure_training(trainer, count)
        device = trainer.step.device
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        about = {
            "ranks": group.size,
            "global_batch_size": trainer.settings.global_batch_size,
            "threads": torch.get_num_threads(),
            "device": hardware,
            "settings": trainer.settings.model_dump(exclude_none=True),
            "versions": versions(),
        }
        if group.rank == 0:
            write_line(f"{MARK}{json.dumps(about | result)}")


def main() -> int:
    """Run the measurement that the command line names, and return the exit code.

    The arguments are `what`, the number of steps, and then the trainer's flags.
    """
    what, count, *arguments = sys.argv[1:]
    try:
        flags = parse_flags(arguments)
    except RunError as error:
        return report_unconnected(error)
    join: Join = functools.partial(join_as_launched, flags=flags)
    if launcher_size() == 1:
        join = functools.partial(join_torch, None, None, False)
    work = functools.partial(measure, what=what, count=int(count), flags=flags)
    stopping = Stopping(**pick(flags, Stopping))
    return supervised(join, work, stopping.stall_timeout)


if __name__ == "__main__":
    sys.exit(main())

"""What the launcher starts on each rank. Rank 0 prints the result, so no disk need be shared."""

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
_RATE = 1e-6  # A step's time does not depend on it, and this one cannot diverge.


def _endless(trainer: Trainer) -> Iterator[Batch]:
    """From the run's last epoch on, where growing images have their final size."""
    epochs = itertools.count(trainer.settings.epochs - 1)
    return HEARTBEAT.beating(batch for epoch in epochs for batch in trainer.batches.train(epoch, 0))


def _time_steps(
    trainer: Trainer, batches: Iterator[Batch], step: Callable[[Batch], object], count: int
) -> tuple[float, float]:
    """The mean seconds of a step, and of its wait for data."""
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
    """All ranks step at once, as before, but each by itself and on one batch."""
    plain = {"strategy": "allreduce", "step_in_backward": False, "use_adasum": False}
    settings = trainer.settings.model_copy(update=plain)
    alone = TrainStep(trainer.step.model, settings, SoloGroup(), loss=trainer.step.loss)
    alone.steps_taken = trainer.step.steps_taken
    step = functools.partial(alone.step, rate=_RATE)
    return _time_steps(trainer, HEARTBEAT.beating(itertools.repeat(batch)), step, count)[0]


def _peak_mib(device: torch.device) -> dict[str, float]:
    peaks = {"peak_host_mib": peak_resident_mib()}
    if device.type == "cuda":
        peaks["peak_gpu_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
    return peaks


def time_training(trainer: Trainer, count: int) -> dict[str, Any]:
    strategy, group, batches = trainer.step, trainer.group, _endless(trainer)
    # Late in the run, where PowerSGD compresses and a whitening layer's bias rests.
    strategy.steps_taken = trainer.settings.epochs * trainer.plan.progress.steps_per_epoch
    step, data = _time_steps(trainer, batches, functools.partial(strategy.step, rate=_RATE), count)
    peaks = _peak_mib(strategy.device)
    with strategy.pooled_model():  # It ends any exchange that gossip has in flight.
        pass
    alone = _compute_seconds(trainer, next(batches), count) if group.size > 1 else step - data
    everyone = group.allgather_object({"step": step, "data": data, "compute": alone} | peaks)
    slowest = {name: max(own[name] for own in everyone) for name in everyone[0]}
    compute = min(slowest["compute"], slowest["step"] - slowest["data"])
    return {
        "images_per_second": trainer.settings.global_batch_size / slowest["step"],
        "step_seconds": slowest["step"],
        "data_seconds": slowest["data"],
        "compute_seconds": compute,
        "communication_seconds": max(0.0, slowest["step"] - slowest["data"] - compute),
        **{name: slowest[name] for name in peaks},
        "gradient_bytes": sum(p.nbytes for p in strategy.strategy.parameters),
        "wire_seconds": wire_seconds(group, _MESSAGE_REPEATS),
        "allreduce_seconds": [
            (size, allreduce_seconds(group, strategy.device, size, _MESSAGE_REPEATS))
            for size in (_MESSAGE_BYTES if group.size > 1 else ())
        ],
    }


def time_input(trainer: Trainer, count: int) -> dict[str, Any]:
    seconds, _ = _time_steps(trainer, _endless(trainer), lambda batch: None, count)
    return {
        "images_per_second": trainer.settings.global_batch_size / seconds,
        "uses_workers": trainer.batches.loader is not None,
    }


def measure(group: Group, what: str, count: int, flags: Overrides) -> None:
    with open_trainer(flags, group) as trainer, HEARTBEAT.doing("timing", patient=True):
        result = (time_input if what == "input" else time_training)(trainer, count)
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
    what, count, *arguments = sys.argv[1:]
    try:
        flags = parse_flags(arguments)
    except RunError as error:
        return report_unconnected(error)
    join: Join = functools.partial(join_as_launched, flags=flags)
    if launcher_size() == 1:
        join = functools.partial(join_torch, None, None, False)
    work = functools.partial(measure, what=what, count=int(count), flags=flags)
    return supervised(join, work, Stopping(**pick(flags, Stopping)).stall_timeout)


if __name__ == "__main__":
    sys.exit(main())

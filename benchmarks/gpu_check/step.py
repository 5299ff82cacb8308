"""Checks of how a step moves its data: NCCL, the side stream, and what the host waits for."""

import itertools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu_check.trial import Finding, Trial
from ringdance.data import uploads
from ringdance.data.batches import Batch
from ringdance.data.loaders.shared_batches import SharedBatches
from ringdance.training.run import open_trainer
from ringdance.training.step import StepOutcome, TrainStep

# Some 50 ms, in which the workers would fill a slot again and the host would fetch several batches.
_DELAY_CYCLES = 10**8
# The self-checks and cuDNN's search for algorithms wait for the GPU in the first steps.
_FIRST_WATCHED_STEP, _LAST_STEP = 5, 12


def uses_nccl(trial: Trial) -> Finding:
    """Whether the group has NCCL, and a run's opening lines say so. A rehearsal must deny it."""
    trial.train("--dataset demo -a lenet --global-batch-size 16 --stop-after-steps 3 --out run")
    said = re.search(r"gradients travel .*", trial.output())
    line = trial.group.broadcast_object(said[0] if said else "nothing about its transport")
    has_nccl = trial.group.sums_by_nccl(torch.device(trial.device))
    is_wanted = not trial.is_rehearsal
    detail = f"The run says: {line}."
    if is_wanted and not has_nccl:
        detail = f"This {trial.group.description} has no NCCL. {detail}"
    ok = has_nccl == is_wanted and ("by NCCL" in line) == is_wanted
    return Finding(ok, detail, {"nccl": has_nccl})


def _feed(trial: Trial) -> tuple[list[Tensor], bool]:
    """Returns two epochs' inputs and labels, and whether the workers' memory is pinned."""
    augmentation = "--recipe imagenet-v2 --precision fp32 --crop-padding 2 --cutout 8"
    size, workers = trial.choose(on_gpu=(224, 4), in_rehearsal=(32, 1))
    sizes = f"--image-size {size} --global-batch-size 8 --val-batch-size 2 -j {workers}"
    flags = trial.flags(f"{trial.photographs()} -a lenet {augmentation} {sizes} --out run")
    with open_trainer(flags, trial.group) as trainer:
        batches = itertools.chain(trainer.batches.train(0, 0), trainer.batches.train(1, 0))
        training = (one_pass for batch in batches for one_pass in batch.passes)
        # They stay on the device: a copy to the host would wait, and so hide a race.
        passes = itertools.chain(training, trainer.batches.val())
        tensors = [tensor.clone() for one_pass in passes for tensor in one_pass]
        assert trainer.batches.loader and isinstance(trainer.batches.loader.engine, SharedBatches)
        return tensors, trainer.batches.loader.engine._is_pinned


def _after_a_delay(delayed: str) -> Callable[[uploads.SideStream, Tensor], tuple[Tensor, Any]]:
    """Returns a `SideStream.copy` that first keeps the `copying` or the `computing` stream busy."""
    copy = uploads.SideStream.copy

    def delayed_copy(side: uploads.SideStream, source: Tensor) -> tuple[Tensor, Any]:
        if side._device.type == "cuda" and source.dtype == torch.uint8:
            stream = side._stream if delayed == "copying" else torch.cuda.current_stream()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(_DELAY_CYCLES)
        return copy(side, source)

    return delayed_copy


def loader_matches_plain_copy(trial: Trial) -> Finding:
    """A late copy would read a slot that was freed too soon. Late kernels would read a later copy.

    The uploader's self-check is off, since it would hide both.
    """
    with mock.patch.object(uploads, "DEVICES", set()):
        expected, is_pinned = _feed(trial)
    for delayed in ("copying", "computing"):
        with (
            trial.fast_paths(),
            mock.patch.object(uploads, "CHECKED_UPLOADS", 0),
            mock.patch.object(uploads.SideStream, "copy", _after_a_delay(delayed)),
        ):
            found, _ = _feed(trial)
        wrong = sum(not torch.equal(*pair) for pair in zip(found, expected, strict=True))
        if wrong:
            detail = f"{wrong} of {len(found)} tensors differ when the {delayed} stream is late."
            return Finding(False, detail)
    detail = f"{len(expected) // 2} batches equal the plain copy's, with either stream late."
    if not (is_pinned or trial.is_rehearsal):
        fallback = "CUDA cannot pin the workers' memory, so the host copies each batch once more."
        return Finding(False, f"{fallback} {detail}")
    return Finding(True, detail, {"batches": len(expected) // 2})


def _forbid_synchronising(trial: Trial, is_forbidden: bool) -> None:
    if not trial.is_rehearsal:
        torch.cuda.set_sync_debug_mode("error" if is_forbidden else "default")


def never_synchronises(trial: Trial) -> Finding:
    """Whole turns of the loop, with the loader and the log, in which torch raises at any wait.

    Its traceback in the log then shows the line. Horovod's own wait for the sums is not torch's.
    """
    step, watched_steps = TrainStep.step, []

    def watched_step(strategy: TrainStep, batch: Batch, rate: float) -> StepOutcome:
        # From one step's start to another's. The last step is followed by the save, which waits.
        is_watched = _FIRST_WATCHED_STEP <= strategy.steps_taken + 1 < _LAST_STEP
        _forbid_synchronising(trial, is_watched)
        watched_steps.append(is_watched)
        return step(strategy, batch, rate)

    network = trial.choose(on_gpu="-a resnet18 -j 2", in_rehearsal="-a lenet --image-size 32 -j 0")
    photographs = f"{trial.photographs()} {network} --global-batch-size 6 --lr 0.01"
    small = trial.choose(on_gpu="", in_rehearsal="-a quicknet --image-size 16")
    runs = (
        f"{photographs} --recipe imagenet",
        f"{photographs} --recipe imagenet-v2 --crop-padding 2 --cutout 8",
        f"--dataset demo --recipe cifar-94 --no-compile --global-batch-size 20 {small}",
    )
    length = f"--log-every 2 --stop-after-steps {_LAST_STEP}"
    with mock.patch.object(TrainStep, "step", watched_step):
        for number, flags in enumerate(runs):
            trial.train(f"{flags} {length} --out run-{number}")
    turns = sum(watched_steps)
    detail = trial.choose(
        on_gpu=f"torch did not wait for the GPU in {turns} turns of the loop. "
        "Horovod's own wait for the sums cannot be seen here.",
        in_rehearsal=f"{turns} turns of the loop ran. A CPU has no waits to detect.",
    )
    return Finding(
        turns == len(runs) * (_LAST_STEP - _FIRST_WATCHED_STEP), detail, {"turns": turns}
    )

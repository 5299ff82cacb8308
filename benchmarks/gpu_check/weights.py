"""Checks that train in fp64 on the device and on CPUs, and compare the weights."""

import math
from collections.abc import Sequence
from unittest import mock

import torch

from benchmarks.gpu_check.trial import Finding, Trial, read_summary, read_weights
from parallel import horovod_group
from ringdance.runtime.failures import from_first_rank

TOLERANCE = 1e-9
_EXACT = "--precision fp64 --warmup-epochs 0 --lr 0.02 --overwrite"


def _small_images(trial: Trial) -> str:
    """A network with BatchNorm and several buckets, and no max-pool, whose ties could differ."""
    size = trial.choose(on_gpu=32, in_rehearsal=8)
    run = "--global-batch-size 16 --bucket-mb 2 --stop-after-steps 5"
    return f"--dataset demo -a wrn_28_2 --image-size {size} {run} {_EXACT}"


def _photographs(trial: Trial) -> str:
    """Two epochs of 8 steps, with validation, every augmentation and a moving average."""
    size = trial.choose(on_gpu=64, in_rehearsal=32)
    run = f"--image-size {size} --global-batch-size 12 --val-batch-size 4 --epochs 2 --ema-every 2"
    return f"{trial.photographs()} --recipe imagenet-v2 -a lenet {run} {_EXACT}"


def _difference(trial: Trial) -> float:
    """The largest between the weights of the runs `device` and `cpu`, as rank 0 reads them."""
    return from_first_rank(trial.group, _read_difference)


def _read_difference() -> float:
    on_device, on_cpu = read_summary("device"), read_summary("cpu")
    is_comparable = on_device["steps"] == on_cpu["steps"] and not on_cpu["skipped_steps"]
    if not is_comparable:
        return math.inf
    found, expected = read_weights("device"), read_weights("cpu")
    differences = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return differences.abs().nan_to_num(math.inf).max().item()


def _compare(trial: Trial, flags: str, variants: Sequence[str] = ("",)) -> float:
    """Trains once on CPUs, and on the device with each of the `variants` added to the flags."""
    trial.train_on_cpu(f"{flags} --out cpu")
    differences = []
    for variant in variants:
        command = f"{flags} {variant} --out device"
        trial.train(command)
        differences.append(_difference(trial))
        if _spares_nccl(trial, command):
            with mock.patch.object(horovod_group, "MOST_BYTES_BESIDE_NCCL", 0):
                trial.train(command)
            differences.append(_difference(trial))
    return max(differences)


def _spares_nccl(trial: Trial, flags: str) -> bool:
    """Whether the run has small blocking sums, which Horovod's ranks send through the host.

    A larger network's would go through NCCL, so both ways are checked.
    """
    blocks = any(flag in flags for flag in ("--sync-bn", "powersgd", "--enable-model-parallel"))
    return blocks and isinstance(trial.group, horovod_group.MpiHorovodGroup)


def _finding(trial: Trial, difference: float, reference: str = "the CPU's") -> Finding:
    detail = f"The weights differ from {reference} by {difference:.1e}."
    if difference > TOLERANCE:
        detail += f" The limit is {TOLERANCE:.0e}."
    shares_gpu = trial.shares_gpu(trial.group.size)
    if shares_gpu:
        detail += " The ranks share one GPU."
    values = {
        "largest_difference": difference if math.isfinite(difference) else None,
        "ranks": trial.group.size,
        "ranks_share_gpu": shares_gpu,
    }
    return Finding(difference <= TOLERANCE, detail, values)


def on_small_images(trial: Trial, flags: str, only_on_device: str = "") -> Finding:
    return _finding(trial, _compare(trial, f"{_small_images(trial)} {flags}", [only_on_device]))


def with_adasum(trial: Trial) -> Finding:
    """Through NCCL, Horovod averages a host's gradients, and uses Adasum only between hosts.

    So on one host the right reference is the plain mean. Without NCCL it is the CPU's Adasum.
    """
    flags = _small_images(trial)
    if trial.group.sums_by_nccl(torch.device(trial.device)):
        difference = _compare(trial, flags, ["--use-adasum"])
        return _finding(trial, difference, "the CPU's mean gradient, as on one host they should,")
    return _finding(trial, _compare(trial, f"{flags} --use-adasum"), "the CPU's Adasum")


def with_other_optimizers(trial: Trial) -> Finding:
    """The device's runs also save in the background after every step."""
    flags = f"--dataset demo -a lenet --global-batch-size 16 --stop-after-steps 5 {_EXACT}"
    variants = (
        "--strategy gossip --optimizer accumadam --lr 0.001",
        "--strategy zero --optimizer muon",
        "--strategy powersgd --powersgd-start-epoch 0",
        "--optimizer muon",
        "--optimizer sutskever",
    )
    saving = ["--checkpoint-minutes 1e-9"]
    return _finding(trial, max(_compare(trial, f"{flags} {one}", saving) for one in variants))


def with_sharded_classifier(trial: Trial) -> Finding:
    """The reference is the dense classifier. The small budget makes it compute logits in chunks."""
    layouts = ("", "--model-parallel-dim 0", "--head-budget-mb 0.0001")
    variants = [f"--enable-model-parallel {layout}" for layout in layouts]
    difference = _compare(trial, f"{_photographs(trial)} --epochs 1 -j 0", variants)
    return _finding(trial, difference, "the CPU's dense classifier's")


def with_cuda_graphs(trial: Trial) -> Finding:
    """The images grow, so several graphs are captured. A rehearsal has no graphs."""
    run = "--global-batch-size 64 --start-size 16 --size-step 8 --growth-epochs 0,0.1"
    flags = f"--dataset demo -a quicknet {run} --stop-after-steps 12 {_EXACT}"
    return _finding(trial, _compare(trial, flags, [trial.choose("--capture-graphs", "")]))


def with_margin(trial: Trial) -> Finding:
    """The reference is the dense classifier. Validation searches among the embeddings."""
    flags = "--dataset demo -a lenet --global-batch-size 64 --epochs 1 --margin arcface --open-set"
    variants = ("", "--enable-model-parallel")
    return _finding(trial, _compare(trial, f"{flags} --embedding-size 16 {_EXACT}", variants))


def resumed_on_photographs(trial: Trial) -> Finding:
    flags, workers = _photographs(trial), trial.choose(on_gpu=3, in_rehearsal=1)
    trial.train_on_cpu(f"{flags} -j 0 --out cpu")
    trial.train(f"{flags} -j {workers} --stop-after-steps 11 --out device")
    trial.train(f"--resume device -j {workers}")
    return _finding(trial, _difference(trial), "the CPU's unbroken run's")

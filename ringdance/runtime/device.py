"""Gives each rank its device and its share of the host's cores."""

import os
import socket

import torch

from ringdance.parallel import Group
from ringdance.runtime import cpu
from ringdance.runtime.failures import fail_together
from ringdance.runtime.gpu_problems import (
    broken_gpu_problem,
    unseen_gpus_problem,
    usable_gpu_count,
)
from ringdance.runtime.gpu_sharing import pose_as_separate_hosts
from ringdance.utils import UserError, warn


def take_hardware(
    wanted: str, group: Group, own_gpu: int | None = None, share_gpu: bool = False
) -> torch.device:
    """Pin this rank to its device, set its threads, and return the device. All ranks must call it.

    `wanted` is the value of --device, and `own_gpu` that of --gpu.
    """
    with fail_together(group):
        device = _pin_device(wanted, group, own_gpu, share_gpu)
    identities = group.allgather_object(_identity(device))
    has_nccl = group.allgather_object(group.sums_by_nccl(device))
    with fail_together(group):
        refuse_shared_gpus(identities, share_gpu)
        _refuse_partial_nccl(has_nccl)
    # If each rank has a GPU of its own, NCCL keeps its faster transports, even with --share-gpu.
    if identities[0] != "cpu" and len(set(identities)) < group.size:
        pose_as_separate_hosts(group)
    _share_cores(group, device)
    if device.type == "cuda" and group.local_size > 1 and group.local_rank == 0:
        warn_of_small_shared_memory()
    return device


def choose_device(
    wanted: str, local_rank: int, local_size: int, gpu_count: int, share_gpu: bool = False
) -> torch.device:
    """Return the device that --device means for this rank, on a host with `gpu_count` GPUs.

    It raises a `UserError` if the host's ranks do not fit on its GPUs.
    """
    if wanted == "cpu" or (wanted == "auto" and not gpu_count):
        return torch.device("cpu")
    if not gpu_count:
        raise UserError(
            f"--device {wanted} needs a GPU, and torch sees none.\n"
            "Use --device cpu, or see `ringdance doctor`."
        )
    if ":" in wanted:
        index = int(wanted.partition(":")[2])
        if index >= gpu_count:
            raise UserError(
                f"--device {wanted} does not fit {local_size} rank(s) on {gpu_count} GPU(s).\n"
                "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if local_size > 1 and not share_gpu:
            raise UserError(
                f"--device {wanted} would put {local_size} ranks on one GPU.\n"
                "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES. "
                "To try the job on that one GPU, add --share-gpu."
            )
        return torch.device("cuda", index)
    if 1 < gpu_count < local_size and not share_gpu:
        raise UserError(
            f"This host has {local_size} ranks and {gpu_count} GPUs.\n"
            "Start one rank for each GPU, or add --share-gpu to try the job on fewer."
        )
    # A scheduler may show each rank only its own GPU, which is then number 0.
    return torch.device("cuda", local_rank % gpu_count)


def _pin_device(wanted: str, group: Group, own_gpu: int | None, share_gpu: bool) -> torch.device:
    if own_gpu is None:
        device = _working_device(wanted, group.local_rank, group.local_size, share_gpu)
    else:
        # --gpu names this process's own GPU, so the host's other ranks do not compete for it.
        device = _working_device(f"cuda:{own_gpu}", group.local_rank, 1, share_gpu)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    return device


class _UnusableGpu(UserError):
    """The host has a GPU, and torch cannot use it."""


def _refuse_if(problem: str | None) -> None:
    if problem:
        raise _UnusableGpu(f"{problem} To use the CPUs, give --device cpu.")


def refuse_unseen_gpus() -> None:
    """Raise if torch sees none of the host's GPUs, so that no job takes the CPUs by accident."""
    _refuse_if(unseen_gpus_problem())


def _working_device(wanted: str, local_rank: int, local_size: int, share_gpu: bool) -> torch.device:
    """Choose the device. A GPU is made the current one, and is tested with a kernel."""
    if wanted == "cpu":
        return torch.device("cpu")
    refuse_unseen_gpus()
    device = choose_device(wanted, local_rank, local_size, usable_gpu_count(), share_gpu)
    if device.type == "cuda":
        _refuse_if(broken_gpu_problem(device))
    return device


def device_for_tool(wanted: str) -> torch.device:
    """Return the device for a short job such as prediction.

    Under auto, a GPU that torch cannot use gives a warning and the CPU, in place of an error.
    """
    try:
        return _working_device(wanted, local_rank=0, local_size=1, share_gpu=False)
    except _UnusableGpu as error:
        if wanted != "auto":
            raise
        warn(f"this runs on the CPU. {error}")
        return torch.device("cpu")


def _identity(device: torch.device) -> str:
    """Return a text that two ranks have in common only if they share a GPU, or both use CPUs."""
    if device.type == "cpu":
        return "cpu"
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


def refuse_shared_gpus(identities: list[str], share_gpu: bool = False) -> None:
    """Raise a `UserError` if ranks share a GPU without --share-gpu, or only some have a GPU.

    `identities` has one entry for each rank: "cpu", or a name that is unique to its GPU.
    """
    for rank, identity in enumerate(identities):
        if (identity == "cpu") != (identities[0] == "cpu"):
            raise UserError(
                f"Of ranks 0 and {rank}, only one has a GPU.\n"
                "Run `ringdance doctor` on both hosts, or use --device cpu."
            )
        if identity != "cpu" and identities.index(identity) != rank and not share_gpu:
            raise UserError(
                f"Ranks {identities.index(identity)} and {rank} would share one GPU.\n"
                "Start one rank for each GPU, or use --device cpu. To try the job on fewer GPUs "
                "than ranks, add --share-gpu."
            )


def _refuse_partial_nccl(has_nccl: list[bool]) -> None:
    """Raise if only some ranks have NCCL: they would wait for each other in different libraries."""
    if any(has_nccl) and not all(has_nccl):
        raise UserError(
            f"Rank {has_nccl.index(True)} has NCCL, and rank {has_nccl.index(False)} has not.\n"
            "Run `ringdance doctor` on both hosts, and install the same builds on all."
        )


def warn_of_small_shared_memory() -> None:
    """Warn if /dev/shm is small, because NCCL passes the gradients of a host's ranks through it."""
    free = cpu.free_shared_memory()
    if free is not None and free < cpu.SMALL_SHARED_MEMORY_BYTES:
        warn(
            f"/dev/shm on {socket.gethostname()} has {free // 2**20:,} MiB free, and NCCL may fail "
            "with a bus error. In a container, start it with --shm-size=8g."
        )


def _share_cores(group: Group, device: torch.device) -> None:
    """Give this rank its share of the host's cores, unless the user has set OMP_NUM_THREADS."""
    host = socket.gethostname()
    own = cpu.physical_cores(cpu.allowed_cpus())
    everyone = group.allgather_object((host, own))
    neighbours = [cores for name, cores in everyone if name == host]
    explicit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    user_has_set_threads = explicit.isdigit() and int(explicit) > 0
    if not user_has_set_threads:
        torch.set_num_threads(cpu.fair_threads(own, neighbours, cpu.cgroup_quota()))
        place_on_host = sum(name == host for name, _ in everyone[: group.rank])
        private_cores = cpu.private_cores(neighbours, place_on_host)
        if device.type == "cpu" and private_cores:
            cpu.pin_to(private_cores)
    if group.rank == 0 and len(own) == 1 and cpu.core_count() > 1:
        warn(
            f"rank 0 is pinned to one core of {cpu.core_count()}. To let it use more, give mpirun "
            "--bind-to none, or srun --cpus-per-task."
        )

"""Check the installation and the machine, and suggest a remedy for each problem.

Under a launcher such as horovodrun, it also tests the ranks' hosts, devices and allreduce.
"""

import argparse
import functools
import importlib.metadata
import json
import math
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import ringdance
from ringdance.commands.finding import Finding
from ringdance.config.launcher import launcher_size
from ringdance.runtime import cpu
from ringdance.utils import say

if TYPE_CHECKING:
    from ringdance.parallel import Group

_INSTALL = "Run `ringdance install-horovod`, or in a checkout scripts/install.sh."
_REBUILD = "Run `ringdance install-horovod --rebuild`."
_PROBE_TIMEOUT_SECONDS = 120

# Each runs in a process of its own, since a broken library can crash the one that loads it.
_TORCH_PROBE = """
import torchvision
from ringdance.commands.gpu_survey import survey_gpus
result = survey_gpus()
"""
_HOROVOD_PROBE = """
import horovod.torch as hvd
if not hasattr(hvd, "init"):
    raise SystemExit("its extension for this torch is missing or does not load")
result = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
"""
# mpi4py takes the MPI that is loaded already, and in the trainer that is Horovod's.
_HOROVOD_FIRST = "import horovod.torch"
_MPI_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
result = {"library": MPI.Get_library_version().splitlines()[0].split(",")[0].strip("\\0 ")}
"""


def _probe(code: str) -> dict[str, Any] | str:
    """Run `code` in a new process, and return its `result` or the last line of its error."""
    command = [sys.executable, "-P", "-c", f"{code}\nimport json; print(json.dumps(result))"]
    try:
        probe = subprocess.run(
            command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_TIMEOUT_SECONDS} s"
    if probe.returncode:
        lines = probe.stderr.strip().splitlines()
        return lines[-1] if lines else f"exit code {probe.returncode}"
    return json.loads(probe.stdout.splitlines()[-1])


def _versions() -> Iterator[Finding]:
    yield Finding("ringdance", ringdance.__version__)
    yield Finding("python", f"{platform.python_version()} on {platform.machine()}")
    for package in ("torch", "torchvision", "horovod", "mpi4py", "tensorboard", "tqdm"):
        try:
            yield Finding(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(package, "not installed", _INSTALL)


def devices(torch: dict[str, Any] | str, has_driver: bool) -> Finding:
    """Describe the GPUs. `torch` is the result of `survey_gpus`, or the error that it gave."""
    if isinstance(torch, str):
        remedy = "torch and torchvision must match. Delete .venv and run scripts/install.sh."
        return Finding("devices", f"torch or torchvision does not load: {torch}", remedy)
    if torch.get("problem"):
        return Finding("devices", *torch["problem"].split("\n", 1))
    if torch["gpus"]:
        versions = f"torch for CUDA {torch['cuda']}"
        if torch.get("driver"):
            versions += f", driver {torch['driver']}"
        return Finding("devices", f"{', '.join(torch['gpus'])} ({versions})")
    if not has_driver:
        return Finding("devices", "CPU, no GPU")
    if torch["cuda"]:
        remedy = (
            f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch['cuda']} or later."
        )
    else:
        remedy = (
            "This torch has no CUDA. Name a CUDA build in RINGDANCE_TORCH for scripts/install.sh."
        )
    return Finding("devices", "an NVIDIA driver is installed, but torch sees no GPU", remedy)


def horovod(built: dict[str, Any] | str, has_gpu: bool) -> Iterator[Finding]:
    """Describe Horovod's build. `built` says which libraries it has, or is its import error."""
    if isinstance(built, str):
        yield Finding("controllers", f"Horovod does not load: {built}", _REBUILD)
        return
    names = [name for name in ("MPI", "Gloo") if built[name]]
    remedy = "" if built["MPI"] and built["Gloo"] else _REBUILD
    yield Finding("controllers", ", ".join(names) or "none", remedy)
    if built["NCCL"]:
        yield Finding("NCCL", "built in")
    elif has_gpu:
        state = "not built in, so gradients pass through host memory"
        yield Finding("NCCL", state, "Run `ringdance install-horovod --device gpu`.")
    else:
        yield Finding("NCCL", "not built in, and not needed without a GPU")


def _mpi(horovod_loads: bool) -> Iterator[Finding]:
    code = _HOROVOD_FIRST + _MPI_PROBE if horovod_loads else _MPI_PROBE
    found = _probe(code)
    launcher = shutil.which("mpirun")
    remedy = f"{_INSTALL} On a cluster, load its MPI module first."
    if isinstance(found, str):
        yield Finding("MPI", f"does not load: {found}", remedy)
    else:
        yield Finding("MPI", found["library"])
    if launcher:
        yield Finding("mpirun", launcher)
    else:
        yield Finding("mpirun", "not on PATH", remedy)


def cores(allowed: int, total: int, quota: float) -> Finding:
    """Describe the usable CPU cores. Being pinned to one of several is a problem."""
    state = f"{allowed} of {total} usable"
    if quota < math.inf:
        state += f", quota {quota:g}"
    is_pinned = allowed == 1 and total > 1
    remedy = "This process is pinned. Give mpirun --bind-to none, or srun --cpus-per-task."
    return Finding("cores", state, remedy if is_pinned else "")


def shared_memory(free_bytes: int) -> Finding:
    """Describe the free space in /dev/shm. Too little for MPI and NCCL is a problem."""
    remedy = "MPI and NCCL need more. In a container, start it with --shm-size=8g."
    is_small = free_bytes < cpu.SMALL_SHARED_MEMORY_BYTES
    return Finding("shared memory", f"{free_bytes // 2**20:,} MiB free", remedy if is_small else "")


def _findings() -> Iterator[Finding]:
    yield from _versions()
    torch, built = _probe(_TORCH_PROBE), _probe(_HOROVOD_PROBE)
    has_gpu = isinstance(torch, dict) and bool(torch["gpus"] or torch["problem"])
    yield from horovod(built, has_gpu)
    yield from _mpi(horovod_loads=isinstance(built, dict))
    yield devices(torch, has_driver=shutil.which("nvidia-smi") is not None)
    yield cores(len(cpu.physical_cores(cpu.allowed_cpus())), cpu.core_count(), cpu.cgroup_quota())
    free_bytes = cpu.free_shared_memory()
    if free_bytes is not None:
        yield shared_memory(free_bytes)


def _show(findings: Iterable[Finding]) -> int:
    """Print the findings, and return the exit code."""
    problems = 0
    for subject, state, remedy in findings:
        status = "PROBLEM" if remedy else "ok"
        say(f"{status:<8} {subject:<14} {state}")
        if remedy:
            say(f"{'':<23} {remedy}")
            problems += 1
    if problems:
        say(f"{problems} problem(s).")
        return 1
    say("No problem found.")
    return 0


def _on_ranks(group: "Group", share_gpu: bool) -> int:
    from ringdance.commands.cluster import cluster_findings

    findings: list[Finding] = []
    if group.rank == 0:
        findings += _findings()  # These count the usable cores, so they come before the pinning.
    findings += cluster_findings(group, share_gpu)
    exit_code = _show(findings) if group.rank == 0 else None
    return group.broadcast_object(exit_code)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `ringdance doctor`."""
    parser.add_argument(
        "--share-gpu", action="store_true", help="Under a launcher, let several ranks use one GPU."
    )


def run(_options: argparse.Namespace) -> int:
    """Print the findings, and return the exit code: 1 if there is a problem, and otherwise 0."""
    if launcher_size() == 1:
        return _show(_findings())
    # Not at the top: alone, the doctor must run even where the trainer's packages are missing.
    from ringdance.runtime.joining import join_as_launched
    from ringdance.runtime.supervisor import supervised

    work = functools.partial(_on_ranks, share_gpu=getattr(_options, "share_gpu", False))
    return supervised(join_as_launched, work, _PROBE_TIMEOUT_SECONDS)

"""Install Horovod into the running Python environment, and check it on two ranks."""

import argparse
import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from ringdance.install import cuda, horovod_wheel
from ringdance.install.commands import PIP, InstallError, run_or_explain
from ringdance.install.gpus import Gpus, find_gpus, parse_architectures
from ringdance.install.horovod_edits import VERSION
from ringdance.install.toolchain import provide_toolchain

_HOROVODRUN = "from horovod.runner.launch import run_commandline; run_commandline()"
_CHECK_TIMEOUT_SECONDS = 180
_ENDING_SECONDS = 10


def check_allreduce(device_type: str = "cpu", ranks: int = 2) -> None:
    check = [sys.executable, "-P", str(Path(__file__).with_name("rank_check.py")), device_type]
    command = [sys.executable, "-P", "-c", _HOROVODRUN, "-np", str(ranks), *check]
    what = f"An allreduce of a {device_type} tensor on {ranks} rank(s)"
    remedy = "Run `ringdance doctor`, or build again: ringdance install-horovod --rebuild"
    if device_type == "cuda":
        remedy = f"Set NCCL_DEBUG=INFO to see NCCL's own account. {remedy}"
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=cuda.with_visible_gpus(),
    ) as job:
        try:
            output = job.communicate(timeout=_CHECK_TIMEOUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            _end(job)
            raise InstallError(f"{what} did not end.\n{remedy}") from None
    # Ranks that each believe they are alone would pass their own check.
    if job.returncode or f"sum of {ranks} ranks" not in output:
        raise InstallError(f"{what} failed:\n{output[-3000:]}\n{remedy}")


def _end(job: subprocess.Popen[str]) -> None:
    """horovodrun passes the first request on to the ranks, and ends them at the second."""
    for stop in (job.terminate, job.terminate, job.kill):
        stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_ENDING_SECONDS)


def install_requirements() -> None:
    """The packages of the extra `horovod`, which an installation from a wheel may lack."""
    marked = (entry.partition(";") for entry in importlib.metadata.requires("ringdance") or ())
    wanted = [name.strip() for name, _, marker in marked if re.search("['\"]horovod", marker)]
    remedy = "Check the network and pip's index."
    run_or_explain([*PIP, "install", *wanted], "Horovod's packages cannot be installed", remedy)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "gpu"],
        help="The device to build Horovod for. gpu builds it with NCCL, and auto does so if "
        "nvidia-smi shows a GPU. The default is the previous choice, or else auto.",
    )
    parser.add_argument(
        "--rebuild", action="store_true", help="Build Horovod again, even if a wheel is cached."
    )
    parser.add_argument(
        "--no-system-packages",
        action="store_true",
        help="Do not use the system's package manager. Install missing programs into the Python "
        "environment instead.",
    )


def use_own_programs() -> None:
    """Put the environment's commands first on PATH, as activating it does."""
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([scripts, path])


def wanted_architectures(device: str | None) -> str:
    return horovod_wheel.choose_cuda_architectures(device, _remembered_architectures())


def remember_architectures(device: str | None, architectures: str) -> None:
    """For later calls. Call it after a success, or a mistake would outlast its call."""
    if architectures or device == "cpu":
        _remembered_architectures().write_text(architectures)
    elif device == "auto":
        _remembered_architectures().unlink(missing_ok=True)


def _remembered_architectures() -> Path:
    return Path(sys.prefix, "ringdance-cuda-architectures")


def install_horovod(architectures: str, rebuild: bool, use_system_packages: bool) -> str:
    """For the GPUs of `architectures`, or for CPUs. Returns what was checked."""
    gpus = find_gpus() if architectures else Gpus()
    if architectures:  # Before minutes of building.
        torch = cuda.inspect_torch(on_gpu=bool(gpus.architectures))
        cards = sorted({*parse_architectures(architectures), *gpus.architectures})
        cuda.refuse_unfit_torch(torch, cards, gpus)
    provide_toolchain(use_system_packages)
    target = horovod_wheel.detect_target(architectures)
    if rebuild or not horovod_wheel.is_installed(target):
        install_requirements()
        wheel = horovod_wheel.obtain_wheel(target, rebuild)
        if not horovod_wheel.is_whole(wheel):
            print(f"The cached {wheel} is damaged, so it is built again.", flush=True)
            wheel = horovod_wheel.obtain_wheel(target, rebuild=True)
        command = [*PIP, "install", "--no-index", "--no-deps", "--force-reinstall", str(wheel)]
        run_or_explain(command, f"{wheel} cannot be installed", "Build it again with --rebuild.")
    check_allreduce()
    checked = f"Horovod {VERSION} beside torch {target.torch}: allreduce on 2 ranks works."
    return f"{checked}\n{_check_gpus(architectures, gpus)}"


def _check_gpus(architectures: str, gpus: Gpus) -> str:
    if not architectures:
        return (
            "It is built for CPUs, without NCCL. For GPUs on other hosts, install with --device "
            "gpu and their compute capabilities, such as HOROVOD_BUILD_CUDA_CC_LIST=80,90."
        )
    if not gpus.architectures:
        return (
            f"It is built with NCCL for GPUs of {architectures}. This host has none to check it "
            "on: run the installer once more on a host that has."
        )
    # NCCL takes one rank for each GPU, and a scheduler may have granted only one.
    visible = cuda.with_visible_gpus().get("CUDA_VISIBLE_DEVICES")
    ranks = min(2, len(visible.split(",") if visible else gpus.architectures))
    check_allreduce("cuda", ranks)
    return f"NCCL sums a CUDA tensor on {ranks} GPU(s), with driver {gpus.driver}."


def reporting(work: Callable[[], str]) -> int:
    """Print the result of `work`, or its failure. Returns the exit code."""
    try:
        print(work())
    except (InstallError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def run(arguments: argparse.Namespace) -> int:
    def work() -> str:
        use_own_programs()
        architectures = wanted_architectures(arguments.device)
        checked = install_horovod(
            architectures, arguments.rebuild, not arguments.no_system_packages
        )
        remember_architectures(arguments.device, architectures)
        return checked

    return reporting(work)

"""Install Horovod into the running Python environment, and check it on two ranks."""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

from ringdance.install import horovod_wheel
from ringdance.install.toolchain import InstallError, ensure_toolchain

_ALLREDUCE_CHECK = """
from mpi4py import MPI
import horovod.torch as hvd, torch
hvd.init(comm=MPI.COMM_WORLD)
total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum).item()
assert hvd.gloo_built() and total == 3 == MPI.COMM_WORLD.allreduce(hvd.rank() + 1), total
"""
_CHECK_TIMEOUT_SECONDS = 180


def check_allreduce() -> None:
    launcher = [
        sys.executable,
        "-P",
        "-c",
        "from horovod.runner.launch import run_commandline as r; r()",
    ]
    command = [*launcher, "-np", "2", sys.executable, "-P", "-c", _ALLREDUCE_CHECK]
    remedy = "Run `ringdance doctor`, or build again: ringdance install-horovod --rebuild"
    try:
        check = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CHECK_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InstallError(f"An allreduce on two ranks did not end.\n{remedy}") from None
    if check.returncode:
        raise InstallError(f"An allreduce on two ranks failed:\n{check.stderr[-3000:]}\n{remedy}")


def install_requirements() -> None:
    """The packages of the extra `horovod`, which an installation from a wheel may lack."""
    marked = (entry.partition(";") for entry in importlib.metadata.requires("ringdance") or ())
    wanted = [name.strip() for name, _, marker in marked if re.search("['\"]horovod", marker)]
    subprocess.run([*horovod_wheel.PIP, "install", "-q", *wanted], check=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "gpu"],
        help="gpu builds with NCCL; auto does so where nvidia-smi shows a GPU. "
        "Default: as before, else auto",
    )
    parser.add_argument("--rebuild", action="store_true", help="ignore the cached wheel")
    parser.add_argument(
        "--no-system-packages",
        action="store_true",
        help="print the command for missing system packages instead of running it",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        ensure_toolchain(may_install=not arguments.no_system_packages)
        memory = Path(sys.prefix, "ringdance-cuda-architectures")
        architectures = horovod_wheel.choose_cuda_architectures(arguments.device, memory)
        target = horovod_wheel.detect_target(architectures)
        if arguments.rebuild or not horovod_wheel.is_installed(target):
            install_requirements()
            wheel = horovod_wheel.obtain_wheel(target, arguments.rebuild)
            install = [*horovod_wheel.PIP, "install", "-q", "--no-deps", "--force-reinstall"]
            subprocess.run([*install, str(wheel)], check=True)
        if architectures or arguments.device == "cpu":
            memory.write_text(architectures)
        elif arguments.device == "auto":
            memory.unlink(missing_ok=True)
        check_allreduce()
    except (InstallError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(
        f"Horovod {horovod_wheel.VERSION} beside torch {target.torch}: allreduce on 2 ranks works."
    )
    return 0

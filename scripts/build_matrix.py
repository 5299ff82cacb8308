"""Install with other compilers, MPIs and Pythons, and train on two ranks with each build.

Each row takes minutes and up to 10 GB. One that fails does not end the others.
"""

import argparse
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ringdance.install import conda_forge, horovod_wheel
from ringdance.install.commands import InstallError, first_error
from ringdance.install.horovod_edits import EDITS, apply_edits
from utils import cache_home

SCRIPTS = Path(__file__).resolve().parent
LARGEST_BUNDLE_BYTES = 60 * 2**20
# What a GPU host's image usually has beside torch.
_ON_A_GPU_HOST = ("huggingface_hub", "numpy", "pillow", "scipy", "tensorboard")
_MPI_OR_SSH = re.compile(r"mpi|orte|ompi|opal|prte|oshrun|hydra|ssh$|rsh$")


class Row:
    """One row's folder and log."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / "log"
        self.variables = dict(os.environ, RINGDANCE_VENV=str(folder / "venv"))

    def run(self, *command: str | Path) -> str:
        """Returns what the command has added to the log."""
        with self.log.open("ab") as log:
            start = log.tell()
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if done.returncode:
            raise InstallError(first_error(output))
        return output

    def use(self, *packages: str) -> None:
        """Put these packages of conda-forge first on PATH."""
        self.variables["PATH"] = f"{programs(*packages)}{os.pathsep}{self.variables['PATH']}"

    def install_and_train(self, *flags: str) -> None:
        self.run(SCRIPTS / "install.sh", "--extras=none", "--no-system-packages", *flags)
        self.run(SCRIPTS / "demo.sh")


def programs(*packages: str) -> Path:
    """The folder of these packages' programs. They are fetched once."""
    prefix = cache_home() / "matrix" / re.sub(r"[^\w.]+", "-", " ".join(packages))
    is_whole = prefix / "installed"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests that run side by side ask for the same packages.
        if not is_whole.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            conda_forge.create_environment(prefix, packages)
            is_whole.touch()
    return prefix / "bin"


def _gpu_hosts_python(row: Row) -> str:
    """conda's Python 3.12 with torch 2.11 for CUDA 13, in an environment that rows share."""
    host = row.folder.parent / "python-3.12-with-torch"
    row.run(programs("python=3.12") / "python", "-m", "venv", host)
    row.run(host / "bin/pip", "install", "torch==2.11.0", "torchvision==0.26.0", *_ON_A_GPU_HOST)
    return str(host / "bin/python")


def gcc12_for_cuda12(row: Row) -> None:
    """A login node builds for V100s. The installer picks their torch, and fetches their nvcc."""
    row.use("gxx=12", "binutils", "openmpi=4.1", "python=3.11")
    row.variables |= {"PYTHON": "python3.11", "HOROVOD_BUILD_CUDA_CC_LIST": "70"}
    row.run(SCRIPTS / "install.sh", "--extras=none", "--device=gpu", "--cuda=12")
    row.run(SCRIPTS / "demo.sh")


def gcc13_nccl_offline(row: Row) -> None:
    """A GPU host without a network, MPI or ssh. It rehearses the GPU check, from a small bundle."""
    row.variables["PYTHON"] = _gpu_hosts_python(row)
    bundle, left_out = row.folder / "bundle.tar.gz", ",".join(_ON_A_GPU_HOST)
    left_out += ",imagecodecs,pyarrow"  # The host lacks these, and the check needs neither.
    row.run(SCRIPTS / "bundle.sh", bundle, "--tools=mpi,make", f"--leave-out={left_out}")
    if bundle.stat().st_size > LARGEST_BUNDLE_BYTES:
        raise InstallError(f"The bundle has {bundle.stat().st_size:,} bytes.")
    row.variables |= {
        "PATH": str(_system_without_mpi(row.folder / "bin")),
        "XDG_CACHE_HOME": str(row.folder / "cache"),
        "HOROVOD_BUILD_CUDA_CC_LIST": "90",
    }
    row.use("gxx=13", "binutils")
    if not shutil.which("nvcc"):
        row.use(*conda_forge.packages_of(["nvcc=13.0"]))
    only_loopback = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    only_loopback += ['ip link set lo up && exec "$@"', "sh"]
    row.run(*only_loopback, SCRIPTS / "gpu-check.sh", f"--bundle={bundle}", "--device=cpu")


def _system_without_mpi(folder: Path) -> Path:
    folder.mkdir()
    for place in ("/usr/local/bin", "/usr/bin", "/usr/sbin"):
        for program in Path(place).iterdir():
            link = folder / program.name
            if not _MPI_OR_SSH.match(program.name) and not link.is_symlink():
                link.symlink_to(program)
    return folder


def gcc14_openmpi5(row: Row) -> None:
    row.use("gxx=14", "binutils", "openmpi=5.0.11")
    row.variables["PYTHON"] = sys.executable
    row.install_and_train("--existing-torch")


def gcc15_mpich(row: Row) -> None:
    row.variables["PYTHON"] = _gpu_hosts_python(row)
    row.use("gxx=15", "binutils", "mpich")
    row.install_and_train("--existing-torch")


def debian13(row: Row, who: str) -> None:
    row.run(SCRIPTS / "fresh-debian.sh", row.folder / "system", who, "scripts/demo.sh")


def headers_compile(row: Row, gcc: int) -> None:
    """The two files that a newer gcc refuses in Horovod's own source."""
    row.use(f"gxx={gcc}", "binutils")
    source = horovod_wheel.unpack_source(row.folder)
    apply_edits(source, EDITS)
    files = [source / "horovod/common" / name for name in ("group_table.cc", "message.cc")]
    headers = source / "third_party/flatbuffers/include"
    row.run("c++", "-std=c++20", "-fsyntax-only", "-I", headers, *files)


def horovodrun_starts(row: Row, mpi: str) -> None:
    """This environment's horovodrun, with another MPI's launcher."""
    row.use(mpi)
    horovodrun = Path(sys.executable).with_name("horovodrun")
    rank = "echo rank $OMPI_COMM_WORLD_RANK$PMI_RANK"
    output = row.run(horovodrun, "-np", "2", "sh", "-c", rank)
    if "rank 0" not in output or "rank 1" not in output:
        raise InstallError(f"Two ranks did not start:\n{output}")


ROWS: dict[str, Callable[[Row], None]] = {
    "gcc12-cuda12": gcc12_for_cuda12,
    "gcc13-nccl-offline": gcc13_nccl_offline,
    "gcc14-openmpi5": gcc14_openmpi5,
    "gcc15-mpich": gcc15_mpich,
    "debian13": functools.partial(debian13, who="root"),
    "debian13-no-root": functools.partial(debian13, who="user"),
}
QUICK_ROWS: dict[str, Callable[[Row], None]] = {
    "gcc13-headers": functools.partial(headers_compile, gcc=13),
    "gcc15-headers": functools.partial(headers_compile, gcc=15),
    "openmpi5-starts": functools.partial(horovodrun_starts, mpi="openmpi=5.0.11"),
    "mpich-starts": functools.partial(horovodrun_starts, mpi="mpich"),
}


def run_rows(rows: Mapping[str, Callable[[Row], None]], folder: Path) -> int:
    """Returns the number of failures."""
    failures = 0
    for name, work in rows.items():
        row, began = Row(Path(tempfile.mkdtemp(prefix=f"{name}-", dir=folder))), time.monotonic()
        try:
            work(row)
            result = "ok"
        except InstallError as error:
            failures += 1
            result = f"FAILED. See {row.log}\n{error}"
        print(f"{name:<20} {time.monotonic() - began:5.0f} s  {result}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument(
        "--quick", action="store_true", help="only compile two files and start the launchers"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/matrix"), help="to work in")
    typed = parser.parse_args()
    known = QUICK_ROWS if typed.quick else ROWS
    for name in typed.rows:
        if name not in known:
            parser.error(f"there is no row {name}; choose among {', '.join(known)}")
    typed.folder.mkdir(parents=True, exist_ok=True)
    rows = {name: known[name] for name in typed.rows or known}
    return 1 if run_rows(rows, typed.folder.resolve()) else 0


if __name__ == "__main__":
    sys.exit(main())

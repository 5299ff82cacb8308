"""Fetch Horovod's released source, adapt it to this machine, and build a cached wheel."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ringdance.install import cuda, toolchain
from ringdance.install.commands import (
    PIP,
    InstallError,
    ask,
    cache_root,
    first_error,
    run_or_explain,
)
from ringdance.install.cuda import toolkit_variables
from ringdance.install.gpus import find_gpus, parse_architectures
from ringdance.install.horovod_edits import EDITS, VERSION, WITHOUT_CUDA, Edit, apply_edits

SOURCE_NAME = f"horovod-{VERSION}.tar.gz"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_COMPILER_MEMORY_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Target:
    """All that a wheel depends on. Without `cuda_architectures` it is built for the CPU."""

    torch: str
    python: str
    machine: str
    mpi: str
    cuda_architectures: str = ""
    compiler: str = ""

    @property
    def edits(self) -> tuple[Edit, ...]:
        return EDITS if self.cuda_architectures else (*EDITS, WITHOUT_CUDA)

    @property
    def key(self) -> str:
        """Names the cache folder, and is the wheel's local version."""
        digest = hashlib.sha256(repr((self, self.edits)).encode()).hexdigest()[:12]
        return f"{'gpu' if self.cuda_architectures else 'cpu'}.x{digest}"


def choose_cuda_architectures(device: str | None, memory: Path) -> str:
    """The GPUs to build for, as "80,90", or "" for the CPU. `device` is auto, cpu, gpu or None.

    None repeats an earlier GPU build or a typed `cpu`, kept in `memory`. Otherwise any later
    call, on a login node for one, would undo it.
    """
    if device is None and memory.exists():
        return memory.read_text()
    if device == "cpu":
        return ""
    typed = parse_architectures(os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", ""))
    architectures = typed or find_gpus().architectures
    if device == "gpu" and not architectures:
        raise InstallError(
            "A GPU build was asked for, but nvidia-smi shows no GPU.\n"
            "Name the compute capabilities, for example HOROVOD_BUILD_CUDA_CC_LIST=80,90."
        )
    return ",".join(map(str, sorted(set(architectures))))


def detect_target(cuda_architectures: str) -> Target:
    banner = ask(["mpirun", "--version"]).stdout
    return Target(
        torch=importlib.metadata.version("torch"),
        python=sys.implementation.cache_tag,
        machine=" ".join([platform.machine(), *platform.libc_ver()]),
        mpi=f"{Path(shutil.which('mpirun') or '').resolve()} {' '.join(banner.split()[:5])}",
        cuda_architectures=cuda_architectures,
        compiler=toolchain.compiler_version(),
    )


def cache_folder(target: Target) -> Path:
    return cache_root() / "horovod" / f"torch-{target.torch}-{target.key}"


def is_installed(target: Target) -> bool:
    if not Path(sysconfig.get_path("scripts"), "horovodrun").exists():
        return False  # A borrowed environment's Horovod brings no command along.
    try:
        return importlib.metadata.version("horovod") == f"{VERSION}+{target.key}"
    except importlib.metadata.PackageNotFoundError:
        return False


def obtain_wheel(target: Target, rebuild: bool = False) -> Path:
    """The cached wheel for `target`, built first if there is none."""
    folder = cache_folder(target)
    cached = next(folder.glob("*.whl"), None)
    if cached and not rebuild:
        return cached
    folder.mkdir(parents=True, exist_ok=True)
    # Beside the cache, so that the finished wheel arrives in it by one rename.
    with tempfile.TemporaryDirectory(dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        source = unpack_source(scratch)
        apply_edits(source, target.edits)
        _build(
            source, scratch, os.environ | _build_variables(target, scratch), folder / "build.log"
        )
        wheel = next(scratch.glob("*.whl"))
        return wheel.replace(folder / wheel.name)


def is_whole(wheel: Path) -> bool:
    """Whether each file in the wheel has the checksum that the wheel states for it."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged archive raises nearly any exception.
        return False


def cached_source() -> Path:
    """Where the source archive is kept, so that a later build needs no network."""
    return cache_root() / "horovod" / SOURCE_NAME


def fetch_source() -> Path:
    archive = cached_source()
    if archive.exists() and hashlib.sha256(archive.read_bytes()).hexdigest() == SOURCE_SHA256:
        return archive
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        # pip knows the user's index and proxy, and checks the hash before it runs setup.py.
        requirement = Path(scratch, "source.txt")
        requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
        download = [*PIP, "download", "--no-deps", "--no-binary", "horovod"]
        run_or_explain(
            [*download, "-r", str(requirement), "-d", scratch],
            "Horovod's download failed",
            "Check the network and pip's index. Without a network, install with --bundle.",
        )
        return Path(scratch, SOURCE_NAME).replace(archive)


def unpack_source(folder: Path) -> Path:
    with tarfile.open(fetch_source()) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / f"horovod-{VERSION}"


def _build_variables(target: Target, scratch: Path) -> dict[str, str]:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory_bytes // _COMPILER_MEMORY_BYTES, 16))
    variables = toolchain.build_variables() | {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_LOCAL_VERSION": target.key,
        "MAKEFLAGS": os.environ.get("MAKEFLAGS", f"-j{jobs}"),
        # The bundled Gloo asks for cmake 2.8, which cmake 4 refuses.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
    }
    return variables | (_gpu_variables(target, scratch) if target.cuda_architectures else {})


def _gpu_variables(target: Target, scratch: Path) -> dict[str, str]:
    architectures = parse_architectures(target.cuda_architectures)
    nvcc = cuda.ensure_nvcc(cuda.inspect_torch().cuda, architectures)
    toolkit = toolkit_variables(nvcc)
    # cmake would look for the headers only beside the real nvcc, where conda's are not.
    prefixes = filter(None, [toolkit.get("CUDA_HOME"), os.environ.get("CMAKE_PREFIX_PATH")])
    return toolkit | {
        "CMAKE_PREFIX_PATH": os.pathsep.join(prefixes),
        "CUDACXX": str(nvcc),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_BUILD_CUDA_CC_LIST": target.cuda_architectures,
        "HOROVOD_NCCL_HOME": os.environ.get("HOROVOD_NCCL_HOME") or cuda.link_torch_nccl(scratch),
    }


def _build(source: Path, folder: Path, environment: dict[str, str], log: Path) -> None:
    print(f"Building Horovod {VERSION}, once; it takes a few minutes. Log: {log}", flush=True)
    wheel = [*PIP, "wheel", "-v", "--no-build-isolation", "--no-deps", "--no-cache-dir"]
    command = [*wheel, "--no-index", "-w", str(folder), str(source)]
    with log.open("wb") as output:
        result = subprocess.run(command, stdout=output, stderr=output, env=environment)
    if result.returncode:
        error = first_error(log.read_text(errors="replace").replace(f"{source}/", ""))
        raise InstallError(
            f"Horovod's build failed with {toolchain.compiler_version()}:\n{error}\n"
            f"The whole log is {log}. CC and CXX name another compiler, and MAKEFLAGS=-j1 "
            "lowers the memory that the build takes."
        )

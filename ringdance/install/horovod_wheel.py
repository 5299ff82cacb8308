"""Fetch Horovod's released source, adapt it to a current torch, and build a cached wheel."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ringdance.install.toolchain import InstallError
from utils import cache_home

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
_COMPILER_MEMORY_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Edit:
    file: str
    old: str
    new: str


_EDITS = (
    # torch's headers need C++20. Both files must agree, or Gloo's symbols clash when linking.
    Edit("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    Edit("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    # Debug information makes the build slower and the wheel far larger.
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
)
# Horovod turns CUDA on wherever it finds nvcc, even on a machine without a GPU.
_WITHOUT_CUDA = Edit(
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
    "set(Pytorch_CUDA FALSE)",
)


@dataclass(frozen=True)
class Target:
    """All that a wheel depends on. Without `cuda_architectures` it is built for the CPU."""

    torch: str
    python: str
    machine: str
    mpi: str
    cuda_architectures: str = ""

    @property
    def edits(self) -> tuple[Edit, ...]:
        return _EDITS if self.cuda_architectures else (*_EDITS, _WITHOUT_CUDA)

    @property
    def key(self) -> str:
        """Names the cache folder, and is the wheel's local version."""
        digest = hashlib.sha256(repr((self, self.edits)).encode()).hexdigest()[:12]
        return f"{'gpu' if self.cuda_architectures else 'cpu'}.x{digest}"


def choose_cuda_architectures(device: str | None, memory: Path) -> str:
    """The GPUs to build for, or "" for the CPU. `device` is auto, cpu, gpu or None.

    None repeats an earlier GPU build or a typed `cpu`, kept in `memory`. Otherwise any later
    call, on a login node for one, would undo it.
    """
    if device is None and memory.exists():
        return memory.read_text()
    architectures = ""
    if device != "cpu":
        architectures = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST") or _gpu_architectures()
    if device == "gpu" and not architectures:
        raise InstallError(
            "A GPU build was asked for, but nvidia-smi shows no GPU.\n"
            "Name the compute capabilities, for example HOROVOD_BUILD_CUDA_CC_LIST=80,90."
        )
    if architectures and not _find_nvcc():
        cause = "Horovod's build with NCCL needs nvcc, which was not found."
        remedy = "Install the CUDA toolkit of torch's CUDA version, then run this again."
        if device == "gpu":
            raise InstallError(f"{cause}\n{remedy}")
        print(
            f"warning: {cause} Gradients will pass through host memory.\n{remedy}", file=sys.stderr
        )
        return ""
    return architectures


def _find_nvcc() -> str | None:
    if named := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        return shutil.which(f"{named}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def toolkit_variables() -> dict[str, str]:
    """Names the toolkit that nvcc really lies in: a wrapper on PATH misleads cmake and torch."""
    command = [_find_nvcc() or "nvcc", "--dryrun", "-c", "probe.cu"]
    answer = subprocess.run(command, capture_output=True, text=True).stderr
    top = re.search(r"^#\$ TOP=(.+)$", answer, re.MULTILINE)
    if top and Path(top[1], "include/cuda_runtime.h").exists():
        return dict.fromkeys(("HOROVOD_CUDA_HOME", "CUDA_HOME"), str(Path(top[1]).resolve()))
    return {}


def detect_target(cuda_architectures: str) -> Target:
    banner = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    return Target(
        torch=importlib.metadata.version("torch"),
        python=sys.implementation.cache_tag,
        machine=" ".join([platform.machine(), *platform.libc_ver()]),
        mpi=f"{Path(shutil.which('mpirun') or '').resolve()} {' '.join(banner.split()[:5])}",
        cuda_architectures=cuda_architectures,
    )


def _gpu_architectures() -> str:
    if shutil.which("nvidia-smi") is None:
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    found = {word.replace(".", "") for word in answer.stdout.split()}
    return ",".join(sorted(word for word in found if word.isdigit() and answer.returncode == 0))


def cache_folder(target: Target) -> Path:
    return cache_home() / "horovod" / f"torch-{target.torch}-{target.key}"


def is_installed(target: Target) -> bool:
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
    log = folder / "build.log"
    log.unlink(missing_ok=True)
    print(f"Building Horovod {VERSION}, once; it takes a few minutes. Log: {log}", flush=True)
    # Beside the cache, so that the finished wheel arrives in it by one rename.
    with tempfile.TemporaryDirectory(dir=folder) as scratch_name:
        scratch = Path(scratch_name)
        environment = os.environ | _build_variables(target, scratch)
        source = _fetch_source(scratch, log)
        apply_edits(source, target.edits)
        build = [*PIP, "wheel", "-v", "--no-build-isolation", "--no-deps", "--no-cache-dir"]
        _run_logged([*build, "-w", str(scratch), str(source)], log, "build", environment)
        wheel = next(scratch.glob("*.whl"))
        return wheel.replace(folder / wheel.name)


def _fetch_source(scratch: Path, log: Path) -> Path:
    # pip knows the user's index and proxy, and checks the hash before it runs setup.py.
    requirement = scratch / "source.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    download = [*PIP, "download", "--no-deps", "--no-binary", "horovod", "--no-build-isolation"]
    _run_logged([*download, "-r", str(requirement), "-d", str(scratch)], log, "download")
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def apply_edits(source: Path, edits: tuple[Edit, ...]) -> None:
    for edit in edits:
        path = source / edit.file
        text = path.read_text()
        if edit.old not in text:
            raise InstallError(f"{edit.file} lacks {edit.old!r}: it is not Horovod {VERSION}'s.")
        path.write_text(text.replace(edit.old, edit.new))


def _build_variables(target: Target, scratch: Path) -> dict[str, str]:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(len(os.sched_getaffinity(0)), memory_bytes // _COMPILER_MEMORY_BYTES, 16))
    variables = {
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
    return toolkit_variables() | {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_BUILD_CUDA_CC_LIST": target.cuda_architectures,
        "HOROVOD_NCCL_HOME": os.environ.get("HOROVOD_NCCL_HOME") or _link_torch_nccl(scratch),
    }


def _link_torch_nccl(scratch: Path) -> str:
    """Lay out torch's own NCCL as Horovod expects it, so that one process loads only one."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    folders = list(spec.submodule_search_locations or []) if spec else []
    library = next((path for f in folders for path in Path(f).glob("lib/libnccl.so*")), None)
    if library is None:
        raise InstallError(
            "This torch came without NCCL, so it is probably a CPU build.\n"
            "Install a CUDA build of torch, or set HOROVOD_NCCL_HOME to NCCL's folder."
        )
    home = scratch / "nccl"
    (home / "lib").mkdir(parents=True)
    (home / "include").symlink_to(library.parents[1] / "include")
    (home / "lib" / "libnccl.so").symlink_to(library)
    return str(home)


def _run_logged(
    command: list[str], log: Path, step: str, environment: dict[str, str] | None = None
) -> None:
    with log.open("ab") as output:
        result = subprocess.run(command, stdout=output, stderr=output, env=environment)
    if result.returncode:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower()[:200]][:12] or lines[-12:]
        raise InstallError("\n".join([f"Horovod's {step} failed. From {log}:", *errors]))

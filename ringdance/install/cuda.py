"""What a GPU build needs: a torch that runs on the cards, an nvcc that fits it, and its NCCL."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ringdance.install import conda_forge
from ringdance.install.commands import InstallError, ask, first_error, run_or_explain
from ringdance.install.gpus import USE_THE_CPU, Gpus
from ringdance.install.toolchain import compiler

_TORCH_PROBE = """
import json, sys, torch
failure = ""
if sys.argv[1] == "on-gpu":
    try:
        assert (torch.ones(1, device="cuda") + 1).item() == 2
    except Exception as error:
        failure = str(error).strip().partition("\\n")[0]
kernels = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
print(json.dumps([torch.__version__, torch.version.cuda or "", kernels or "", failure]))
"""
_TRIAL_KERNEL = "#include <cuda_fp16.h>\n#include <string>\n__global__ void trial() {}\n"
_CHOOSE_AGAIN = (
    "In a checkout, scripts/install.sh --device auto picks a torch for this host, unless you "
    "have named one. Or else install the build for your driver and card, such as torch 2.10.0 for "
    "CUDA 12."
)


@dataclass(frozen=True)
class InstalledTorch:
    """`kernels` is as "sm_80 sm_90". `gpu_failure` is what a tensor on the GPU raised."""

    version: str
    cuda: str
    kernels: str
    gpu_failure: str = ""

    def has_kernels_for(self, architecture: int) -> bool:
        """Machine code runs on later cards of its generation, and PTX on all later cards."""
        for kind, digits in re.findall(r"(sm|compute)_(\d+)", self.kernels):
            is_same_generation = int(digits) // 10 == architecture // 10
            if int(digits) <= architecture and (is_same_generation or kind == "compute"):
                return True
        return False


def with_visible_gpus() -> dict[str, str]:
    """The environment for a check on a GPU, even if the calling shell hides them all."""
    variables = dict(os.environ)
    if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        del variables["CUDA_VISIBLE_DEVICES"]
    return variables


def inspect_torch(on_gpu: bool = False) -> InstalledTorch:
    command = [sys.executable, "-P", "-c", _TORCH_PROBE, "on-gpu" if on_gpu else "on-cpu"]
    remedy = "Install torch and torchvision again."
    printed = run_or_explain(command, "torch does not load", remedy, with_visible_gpus())
    return InstalledTorch(*json.loads(printed.splitlines()[-1]))


def refuse_unfit_torch(torch: InstalledTorch, architectures: Sequence[int], gpus: Gpus) -> None:
    """With such a torch, a job would fail or train on the CPUs."""
    lacking = [f"{a / 10:.1f}" for a in architectures if not torch.has_kernels_for(a)]
    if not torch.cuda:
        cause = "is a build for CPUs"
    elif lacking:
        cause = f"has no kernels for GPUs of compute capability {', '.join(lacking)}"
    elif torch.gpu_failure:
        cause = (
            f"is for CUDA {torch.cuda}, and cannot compute on the GPU with driver {gpus.driver}: "
            f"{torch.gpu_failure.rstrip('.')}"
        )
    else:
        return
    raise InstallError(f"torch {torch.version} {cause}.\n{_CHOOSE_AGAIN} {USE_THE_CPU}")


def ensure_nvcc(cuda: str, architectures: Sequence[int]) -> Path:
    """An nvcc for torch's `cuda`. If the host has none that fits, it comes from conda-forge."""
    own = conda_forge.tools_folder() / "bin" / "nvcc"
    named = os.environ.get("HOROVOD_CUDA_HOME")
    candidates = [Path(named, "bin", "nvcc")] if named else [*host_nvccs(), own]
    obstacles = []
    for nvcc in candidates:
        obstacle = nvcc_obstacle(nvcc, cuda, architectures)
        if obstacle is None:
            return nvcc
        if named or nvcc.exists():
            obstacles.append(f"{nvcc} {obstacle}")
    cause = "\n".join([f"Horovod's build with NCCL needs an nvcc for CUDA {cuda}.", *obstacles])
    remedy = f"Install the toolkit of CUDA {cuda}, and name its folder in HOROVOD_CUDA_HOME."
    if named:
        raise InstallError(f"{cause}\n{remedy}")
    print(cause, flush=True)
    try:
        conda_forge.install([f"nvcc={cuda}"])
    except InstallError as error:
        raise InstallError(f"{cause}\n{error}\nOr else: {remedy}") from None
    obstacle = nvcc_obstacle(own, cuda, architectures)
    if obstacle:
        raise InstallError(f"{cause}\n{own} {obstacle}\n{remedy}")
    return own


def host_nvccs() -> list[Path]:
    """The one that the user has chosen first."""
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")]
    found = [shutil.which(f"{home}/bin/nvcc") for home in homes if home] + [shutil.which("nvcc")]
    usual = sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))
    return list(dict.fromkeys(Path(path).resolve() for path in [*found, *usual] if path))


def nvcc_obstacle(nvcc: Path, cuda: str, architectures: Sequence[int]) -> str | None:
    """Why this nvcc cannot serve, or None. A trial finds a card or a compiler that it refuses."""
    release = re.search(r"release (\d+)\.(\d+)", ask([nvcc, "--version"]).stdout)
    if release is None:
        return "does not run."
    if release[1] != cuda.partition(".")[0]:
        return f"is of CUDA {release[1]}.{release[2]}."
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text(_TRIAL_KERNEL)
        output = ["-c", str(source), "-o", str(source.with_suffix(".o"))]
        trial = ask([nvcc, "-ccbin", compiler()[0], *targets, *output])
    return f"fails: {first_error(trial.stderr)}" if trial.returncode else None


def toolkit_variables(nvcc: Path | None = None) -> dict[str, str]:
    """Names the toolkit that nvcc really lies in: a wrapper on PATH misleads cmake and torch."""
    nvcc = nvcc or next(iter(host_nvccs()), Path("nvcc"))
    answer = ask([nvcc, "--dryrun", "-c", "probe.cu"]).stderr
    top = re.search(r"^#\$ TOP=(.+)$", answer, re.MULTILINE)
    if not top or not Path(top[1], "include/cuda_runtime.h").exists():
        return {}
    # conda's toolkit has only a link to nvcc beside its headers, and nvcc fails if so called.
    real_nvcc = Path(top[1], "bin", "nvcc").resolve()
    return {
        "HOROVOD_CUDA_HOME": str(real_nvcc.parents[1]),
        "CUDA_HOME": str(Path(top[1]).resolve()),
    }


def link_torch_nccl(scratch: Path) -> str:
    """Lay out torch's own NCCL as Horovod expects it, so that one process loads only one."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    folders = list(spec.submodule_search_locations or []) if spec else []
    library = next((path for f in folders for path in Path(f).glob("lib/libnccl.so*")), None)
    if library is None:
        raise InstallError(
            "This torch came without NCCL's headers and library.\n"
            "Install a CUDA build of torch with pip, or set HOROVOD_NCCL_HOME to NCCL's folder."
        )
    home = scratch / "nccl"
    (home / "lib").mkdir(parents=True)
    (home / "include").symlink_to(library.parents[1] / "include")
    (home / "lib" / "libnccl.so").symlink_to(library)
    return str(home)

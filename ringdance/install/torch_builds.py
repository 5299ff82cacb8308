"""Which build of torch suits a machine, its GPUs and their driver."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringdance.install.commands import InstallError
from ringdance.install.gpus import USE_THE_CPU

NEWEST_CUDA = 13


@dataclass(frozen=True)
class TorchBuild:
    """`requirements` are arguments for pip. `architectures` are the GPUs that it has code for."""

    requirements: str
    cuda: int
    architectures: range


_CUDA_13 = TorchBuild("torch==2.14.1 torchvision==0.29.1", 13, range(75, 130))
# The last release whose usual x86_64 wheel is for CUDA 12.
_CUDA_12_8 = TorchBuild("torch==2.10.0 torchvision==0.25.0", 12, range(70, 130))
_CUDA_12_6 = TorchBuild(
    "torch==2.14.1+cu126 torchvision==0.29.1+cu126 "
    "--extra-index-url https://download.pytorch.org/whl/cu126",
    12,
    range(50, 100),
)
# The best first. On aarch64, the usual wheels have CUDA only from torch 2.11 on.
_FOR_GPUS = {"x86_64": (_CUDA_13, _CUDA_12_8, _CUDA_12_6), "aarch64": (_CUDA_13, _CUDA_12_6)}
_FOR_CPUS = {"x86_64": _CUDA_13.requirements, "aarch64": "torch==2.9.1 torchvision==0.24.1"}


def choose_torch(machine: str, architectures: Sequence[int], newest_cuda: int = NEWEST_CUDA) -> str:
    """pip's arguments for torch and torchvision. Without `architectures`, it is for CPUs."""
    if not architectures:
        return _FOR_CPUS[machine]
    for build in _FOR_GPUS[machine]:
        if build.cuda <= newest_cuda and all(a in build.architectures for a in architectures):
            return build.requirements
    cards = ", ".join(f"{number / 10:.1f}" for number in sorted(set(architectures)))
    raise InstallError(
        f"No build of torch that is known here serves GPUs of compute capability {cards} with a "
        f"driver for CUDA {newest_cuda} on {machine}.\n"
        f"Upgrade the driver, or name a build in RINGDANCE_TORCH. {USE_THE_CPU}"
    )

"""Explains why torch cannot use a GPU that the host has.

Without these checks a job would train on the CPUs, or fail in its first layer. Each message has the
cause on one line and the remedy on a second.
"""

import os

import torch

from ringdance.runtime.nvml import Driver, MismatchedDriver, find_driver
from ringdance.utils import first_line

_HOW_TO_INSTALL = "(scripts/install.sh picks it, or takes the one named in RINGDANCE_TORCH)"


def usable_gpu_count() -> int:
    """Count the GPUs that torch can start."""
    # device_count() alone asks NVML, which also counts the GPUs of a driver that is too old.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _user_hides_gpus() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Slurm writes NoDevFiles for a job that asked for no GPU.
    return visible is not None and visible.strip().lower() in ("", "-1", "none", "nodevfiles")


def unseen_gpus_problem() -> str | None:
    """Explain why torch sees none of the host's GPUs.

    The result is None if torch sees one, if the host has none, or if the user has hidden them.
    """
    if _user_hides_gpus() or torch.cuda.is_available():
        return None
    try:
        driver = find_driver()
    except MismatchedDriver:
        return (
            "The NVIDIA driver's libraries and its kernel module are of different versions.\n"
            "Reboot the host, as is due after an update of the driver."
        )
    if driver is not None and driver.gpu_count > 0:
        return _explain_unseen_gpus(driver)
    if torch.cuda.device_count() > 0:  # As on AMD's GPUs, which NVML does not know.
        return (
            f"This host has {torch.cuda.device_count()} GPU(s), but torch {torch.__version__} "
            "cannot start them.\nUpdate the driver, or install a torch that suits it."
        )
    return None


def _explain_unseen_gpus(driver: Driver) -> str:
    host = (
        f"This host has {driver.gpu_count} GPU(s) and driver {driver.version}, which runs CUDA up "
        f"to {driver.cuda}"
    )
    build = f"torch {torch.__version__}"
    driver_major = int(driver.cuda.partition(".")[0])
    if torch.version.cuda is None:
        return (
            f"{host}, but {build} was built without CUDA.\n"
            f"Install a torch for CUDA {driver_major} {_HOW_TO_INSTALL}."
        )
    # A driver also runs the later minor versions of its CUDA. 0 means that NVML did not say.
    torch_major = int(torch.version.cuda.partition(".")[0])
    if 0 < driver_major < torch_major:
        return (
            f"{host}, but {build} needs CUDA {torch.version.cuda}.\n"
            f"Update the driver, or install a torch for CUDA {driver_major} {_HOW_TO_INSTALL}."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "not set")
    return (
        f"{host}, but {build} with CUDA {torch.version.cuda} sees none.\n"
        f"Check CUDA_VISIBLE_DEVICES ({visible}), that /dev/nvidia-uvm exists, and on a host with "
        "NVSwitches that nvidia-fabricmanager runs."
    )


def _run_a_kernel(device: torch.device) -> None:
    torch.cuda.set_device(device)  # Or CUDA may take memory on GPU 0 as well.
    torch.ones(1, device=device).add_(1).item()


def broken_gpu_problem(device: torch.device) -> str | None:
    """Make `device` the current GPU, and explain why torch cannot compute on it, or return None."""
    try:
        _run_a_kernel(device)
    except RuntimeError as error:
        cause = first_line(error).removeprefix("CUDA error: ")
    else:
        return None
    if "no kernel image" not in cause:
        return (
            f"GPU {device.index} cannot be used: {cause}.\n"
            "See nvidia-smi for its driver, for other jobs on it, and for a compute mode that "
            "admits only one process."
        )
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}.\n"
        f"Install a torch that has them {_HOW_TO_INSTALL}. Cards before sm_75 need a build for "
        "CUDA 12.6."
    )

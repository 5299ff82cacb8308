"""Asks NVIDIA's driver about this host through NVML, which works even where CUDA does not."""

import ctypes
from typing import NamedTuple

_LIBRARY_AND_KERNEL_MODULE_DIFFER = 18  # NVML_ERROR_LIB_RM_VERSION_MISMATCH


class Driver(NamedTuple):
    """Describes the NVIDIA driver.

    `cuda` is the newest CUDA version that it runs. `gpu_count` ignores CUDA_VISIBLE_DEVICES.
    """

    version: str
    cuda: str
    gpu_count: int


class MismatchedDriver(Exception):
    """The driver's libraries are not those of the kernel module that is loaded."""


def find_driver() -> Driver | None:
    """Return the NVIDIA driver, or None if none is running. It may raise `MismatchedDriver`."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    status = nvml.nvmlInit_v2()
    if status == _LIBRARY_AND_KERNEL_MODULE_DIFFER:
        raise MismatchedDriver
    if status != 0:
        return None
    # A query that fails leaves its value empty or zero.
    version = ctypes.create_string_buffer(80)
    cuda = ctypes.c_int(0)
    count = ctypes.c_uint(0)
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    major, rest = divmod(cuda.value, 1000)  # 12040 is CUDA 12.4.
    return Driver(version.value.decode(), f"{major}.{rest // 10}", count.value)

"""A host's cores and memory: what a rank may use, and keeping freed memory for the next step."""

import contextlib
import ctypes
import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ringdance.data.host_limits import CGROUPS, OWN_CGROUPS, cgroup_values
from ringdance.data.host_limits import free_memory as free_memory

SMALL_SHARED_MEMORY_BYTES = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _core_of(cpu: int) -> int:
    """The first of the hyperthreads that share `cpu`'s arithmetic units."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return int(re.split("[,-]", siblings.read_text())[0]) if siblings.exists() else cpu


def physical_cores(cpus: set[int]) -> set[int]:
    return set(map(_core_of, cpus))


def core_count() -> int:
    """The host's physical cores, whether this process may use them or not."""
    return len(physical_cores(set(range(os.cpu_count() or 1))))


def cgroup_quota(mount: Path = CGROUPS, membership: Path = OWN_CGROUPS) -> float:
    """The cores' worth of time that this process's cgroups allow: infinite without a limit."""
    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = cgroup_values("cpu", files, "cpu.max", mount, membership)
    return min((allowed / period for allowed, period in limits if allowed > 0), default=math.inf)


def peak_resident_mib() -> float:
    if sys.platform == "win32":
        return math.nan
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def usable_cpus() -> int:
    return max(1, int(min(len(allowed_cpus()), cgroup_quota())))


def fair_threads(own_cores: set[int], host_cores: Sequence[set[int]], quota: float) -> int:
    """This rank's share of its cores. `host_cores` has an entry for each rank of the host."""
    share = sum(1 / sum(core in cores for cores in host_cores) for core in own_cores)
    return max(1, int(min(share, quota / len(host_cores)) + 1e-6))


def private_cores(host_cores: Sequence[set[int]], local_rank: int) -> set[int] | None:
    """This rank's equal part of the cores, if the launcher left all ranks on the same ones."""
    shared, count = sorted(host_cores[0]), len(host_cores[0]) // len(host_cores)
    if len(host_cores) == 1 or count == 0 or any(cores != host_cores[0] for cores in host_cores):
        return None
    return set(shared[local_rank * count :][:count])


def pin_to(cores: set[int]) -> None:
    """Keep all threads of this process, Horovod's included, off the other ranks' cores."""
    import psutil  # Not at the top, so that `ringdance doctor` can report it missing.

    if not hasattr(os, "sched_setaffinity"):
        return
    cpus = {cpu for cpu in allowed_cpus() if _core_of(cpu) in cores}
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # The thread has ended since.
            os.sched_setaffinity(thread.id, cpus)


def free_shared_memory() -> int | None:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks, which each step would then have to fault in anew.

    A user's own MALLOC_ variables win.
    """
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    if not any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

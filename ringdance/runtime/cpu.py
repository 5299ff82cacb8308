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
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Options of mallopt, from glibc's malloc.h.
_M_MMAP_THRESHOLD, _USUAL_MMAP_MAX, _LARGE_BLOCK_BYTES = -3, 65536, 16 * 2**20


def allowed_cpus() -> set[int]:
    """Return the numbers of the logical CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _core_of(cpu: int) -> int:
    """Return the first of the hyperthreads that share a physical core with `cpu`."""
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    if not siblings.exists():
        return cpu
    first = re.split("[,-]", siblings.read_text())[0]  # The file holds a list such as 0,8 or 0-1.
    return int(first)


def physical_cores(cpus: set[int]) -> set[int]:
    """Return the physical cores of these logical CPUs, each named by its first hyperthread."""
    return set(map(_core_of, cpus))


def core_count() -> int:
    """Count the host's physical cores, whether this process may use them or not."""
    return len(physical_cores(set(range(os.cpu_count() or 1))))


def cgroup_quota(mount: Path = CGROUPS, membership: Path = OWN_CGROUPS) -> float:
    """Return how many cores' worth of CPU time the cgroups allow, or infinity without a limit."""
    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = cgroup_values("cpu", files, "cpu.max", mount, membership)
    return min((allowed / period for allowed, period in limits if allowed > 0), default=math.inf)


def peak_resident_mib() -> float:
    """Return this process's peak resident memory in MiB. It is NaN on Windows."""
    if sys.platform == "win32":
        return math.nan
    import resource

    # macOS counts in bytes, and Linux in KiB.
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def usable_cpus() -> int:
    """Count the logical CPUs that this process can keep busy, within its affinity and quota."""
    return max(1, int(min(len(allowed_cpus()), cgroup_quota())))


def fair_threads(own_cores: set[int], host_cores: Sequence[set[int]], quota: float) -> int:
    """Return the number of threads that is this rank's fair share of the host's cores.

    `host_cores` has the allowed cores of each rank on the host. A core that several ranks may use
    is divided equally among them, and so is the cgroups' `quota`.
    """
    ranks_on_each_core = [sum(core in cores for cores in host_cores) for core in own_cores]
    share_of_cores = sum(1 / ranks for ranks in ranks_on_each_core)
    share_of_quota = quota / len(host_cores)
    # A sum of fractions may fall just short of the whole number that it should be.
    threads = int(min(share_of_cores, share_of_quota) + 1e-6)
    return max(1, threads)


def private_cores(host_cores: Sequence[set[int]], local_rank: int) -> set[int] | None:
    """Divide the host's cores equally among its ranks, and return this rank's part.

    The result is None if the rank is alone on the host, if there are fewer cores than ranks, or if
    the launcher has already given the ranks different cores.
    """
    shared = sorted(host_cores[0])
    cores_per_rank = len(shared) // len(host_cores)
    launcher_has_pinned = any(cores != host_cores[0] for cores in host_cores)
    if len(host_cores) == 1 or cores_per_rank == 0 or launcher_has_pinned:
        return None
    first = local_rank * cores_per_rank
    return set(shared[first : first + cores_per_rank])


def pin_to(cores: set[int]) -> None:
    """Pin all threads of this process, including Horovod's, to these physical cores."""
    import psutil  # Not at the top, so that `ringdance doctor` can report it missing.

    if not hasattr(os, "sched_setaffinity"):
        return
    cpus = {cpu for cpu in allowed_cpus() if _core_of(cpu) in cores}
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # The thread has ended since.
            os.sched_setaffinity(thread.id, cpus)


def free_shared_memory() -> int | None:
    """Return the free bytes in /dev/shm, or None if the host has no such folder."""
    if not os.path.isdir("/dev/shm"):
        return None
    return shutil.disk_usage("/dev/shm").free


def keep_freed_memory() -> None:
    """Make glibc keep large freed blocks, since each step would otherwise page them in again.

    It does nothing if the user has tuned malloc through the environment.
    """
    libc = _untuned_glibc()
    if libc:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Give the system what glibc has kept, and until `keep_freed_memory` each large freed block.

    Kept blocks are seldom reused by tensors of other sizes, so they can double the peak.
    """
    libc = _untuned_glibc()
    if libc:
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


def _untuned_glibc() -> ctypes.CDLL | None:
    names = ("MALLOC_MMAP_", "MALLOC_TRIM_")
    is_tuned = any(name.startswith(names) for name in os.environ)
    if is_tuned or "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

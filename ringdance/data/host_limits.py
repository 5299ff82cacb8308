"""The limits of the host and its cgroups, and refusing work that cannot fit in the free memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ringdance.utils import UserError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_GIB = 2**30


def cgroup_values(
    controller: str, version_1: Sequence[str], version_2: str, mount: Path, membership: Path
) -> Iterator[list[int]]:
    """The numbers in these files, for each of this process's cgroups that sets a limit."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files, own = version_1 if controllers else (version_2,), Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                texts = [(mount / controllers / folder / name).read_text() for name in files]
                yield list(map(int, " ".join(texts).split()))


def free_memory(mount: Path = CGROUPS, membership: Path = OWN_CGROUPS) -> float:
    """The host's available bytes, or the cgroups' limit if that is lower."""
    import psutil  # Not at the top, so that `ringdance doctor` can report it missing.

    limits = cgroup_values("memory", ("memory.limit_in_bytes",), "memory.max", mount, membership)
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def require_memory(needed_bytes: float, purpose: str, remedy: str) -> None:
    """Raise `UserError` if the free memory and swap are less than `needed_bytes`.

    Linux grants more memory than it has, and kills the process without a message once it is used.
    Callers give the least that they are sure to use, so that nothing is refused which could run.
    """
    import psutil

    free = free_memory()
    if needed_bytes > free and needed_bytes > free + psutil.swap_memory().free:
        raise UserError(
            f"{purpose} would take at least {needed_bytes / _GIB:,.1f} GiB of memory, and "
            f"{free / _GIB:,.1f} GiB are free.\n{remedy}"
        )

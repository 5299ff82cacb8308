"""Libraries' exceptions whose cause is plain, put in words that name the setting to change."""

import errno
import re

from utils import RunError

_SMALLER = (
    "Lower -b: with --global-batch-size, or on a resume, accumulation keeps the run the same. "
    "In validation, lower --val-batch-size. --precision bf16 and --strategy zero need less too."
)
_BY_TEXT = (
    (
        r"shared memory segment|/dev/shm",
        "Shared memory has run out",
        "In a container, start it with --shm-size=8g. Otherwise clear /dev/shm, or set "
        "NCCL_SHM_DISABLE=1.",
    ),
    (r"CUDA.* out of memory|_ALLOC_FAILED", "The GPU's memory has run out", _SMALLER),
    (
        r"can't allocate memory|Cannot allocate memory|bad_alloc|^\w*MemoryError",
        "The host's memory has run out",
        f"{_SMALLER} Each loader worker (-j) takes some as well.",
    ),
    (
        r"No space left on device|Disk quota exceeded",
        "A disk is full",
        "Free some space, or choose another --out, --preload or XDG_CACHE_HOME.",
    ),
    (
        r"Connection (closed|reset) by peer|Horovod has been shut down|gloo.*(Broken pipe|error)",
        "Another rank has ended, or cannot be reached",
        "Its own message, or the launcher's, has the cause. --resume goes on from the last save.",
    ),
)


def explained(error: BaseException) -> RunError | None:
    if not isinstance(error, RuntimeError | MemoryError | OSError):
        return None
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.errno not in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT):
        return None
    for pattern, cause, remedy in _BY_TEXT:
        if re.search(pattern, text):
            return RunError(f"{cause} ({text.splitlines()[0][:200].rstrip('.: ')}).\n{remedy}")
    return None

"""Turns libraries' exceptions with a known cause into messages that say what to change."""

import errno
import os
import re
import traceback

from ringdance.runtime import activities
from ringdance.utils import RunError, first_line, printable

ANOTHER_RANK_ENDED = "Another rank has ended, or cannot be reached"
_GPU_MEMORY = r"CUDA.* out of memory|_ALLOC_FAILED"
_HOST_MEMORY = r"can't allocate memory|Cannot allocate memory|bad_alloc|^\w*MemoryError"
_SMALLER_BATCH = (
    "Lower -b: with --global-batch-size, or on a resume, accumulation keeps the run the same. "
    "--precision bf16 needs less too."
)
_MEMORY_REMEDIES = {
    activities.PREPARING: (
        "Check that DATA, --config, --weights and --resume name the right files. If they do, give "
        "the job more memory, or choose a smaller network (-a) or --image-size."
    ),
    activities.READING_DATA: (
        "Check that DATA and --val-labels name the right files. If some images are huge, lower "
        "--max-pixels. Otherwise give the job more memory. For synthetic data, lower --image-size "
        "or --synthetic-samples."
    ),
    activities.PREPARING_DATA: (
        "Lower --image-size, --global-batch-size or --val-batch-size, which set the buffers' size, "
        "or give the job more memory."
    ),
    activities.BUILDING: (
        "Choose a smaller network (-a) or --image-size. With very many classes, shard the "
        "classifier over several ranks with --enable-model-parallel."
    ),
    activities.LOADING: (
        "If some images are huge, lower --max-pixels. Otherwise lower --image-size, or the images "
        "that are loaded at once: --global-batch-size in training, --val-batch-size in validation."
    ),
    activities.TRAINING: _SMALLER_BATCH,
    activities.TIMING: _SMALLER_BATCH,
    activities.COMPILING: f"{_SMALLER_BATCH} The compiler takes memory too: try --no-compile.",
    activities.UPDATING: (
        "The optimizer's state does not fit. --optimizer sgd needs less than Adam, and "
        "--strategy zero shares the state among the ranks."
    ),
    activities.VALIDATING: "Lower --val-batch-size.",
    activities.SAVING: (
        "A save copies the weights and the optimizer's state. Give the job more memory, or choose "
        "a smaller network (-a)."
    ),
}
# For the tools, which note no activity.
_GPU_REMEDY = (
    "See with nvidia-smi whether other jobs hold it, or use --device cpu. "
    "Lower -b if the command has that flag."
)
_HOST_REMEDY = (
    "Check that the command names the right files, use fewer workers (-j) if it has any, or give "
    "it more memory."
)
# A pattern in the exception's text, the cause, and the remedy.
_SHARED_MEMORY = (
    r"shared memory segment|/dev/shm",
    "Shared memory has run out",
    "In a container, start it with --shm-size=8g. Otherwise enlarge /dev/shm, or set "
    "NCCL_SHM_DISABLE=1.",
)
_BY_TEXT = (
    (
        r"No space left on device|Disk quota exceeded",
        "A disk is full",
        "Free some space, or choose another --out, --preload or XDG_CACHE_HOME.",
    ),
    (
        r"Connection (closed|reset) by peer|Horovod has been shut down|gloo.*(Broken pipe|error)",
        ANOTHER_RANK_ENDED,
        "Its own message, or the launcher's, has the cause. --resume goes on from the last save.",
    ),
    (
        r"value cannot be converted to type \S*(float|Half|BFloat16) without overflow",
        "A product of settings is too large for the weights' precision",
        "Lower --lr or --wd, or bring the --...-factor settings and --lr-knots nearer to 1.",
    ),
    (
        r"No module named '(pyarrow|imagecodecs)'",
        "A package for this kind of data is missing",
        "Install pyarrow and imagecodecs with pip, or from a bundle that has them.",
    ),
    (
        r"Symlink loop from",
        "A link leads back to itself",
        "Name the file or folder that it should lead to.",
    ),
)
_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
_FILE_REMEDIES = {
    errno.EACCES: "Change its permissions or its folder's, or name another place.",
    errno.EPERM: "Change its permissions or its folder's, or name another place.",
    errno.EROFS: "Name a place that can be written.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Name the file or folder that the link should lead to.",
    errno.EMFILE: "Lower -j, or raise the limit on open files (ulimit -n).",
}
_FILE_REMEDY = "Check the path and the disk that holds it, then try again."
_LONGEST_QUOTE = 200


def explained(error: BaseException) -> RunError | None:
    """Translate a library's exception into a `RunError` with a cause and a remedy.

    The result is None for an unknown exception, which is probably a bug and needs its traceback.
    """
    if isinstance(error, RecursionError):
        return _too_deep(error)
    if isinstance(error, OSError) and error.errno not in _SHORTAGES:
        return _unusable_file(error)
    if not isinstance(error, RuntimeError | MemoryError | OSError | ModuleNotFoundError):
        return None
    text = f"{type(error).__name__}: {error}"
    shortened = first_line(text)[:_LONGEST_QUOTE]
    quote = printable(shortened.rstrip(".: "))
    # Shared memory comes first, since its errors also speak of memory or of disk space.
    for pattern, cause, remedy in (_SHARED_MEMORY, *_lack_of_memory(error), *_BY_TEXT):
        if re.search(pattern, text):
            return RunError(f"{cause} ({quote}).\n{remedy}")
    return None


def _lack_of_memory(error: BaseException) -> list[tuple[str, str, str]]:
    """Return rows like those of `_BY_TEXT`, with a remedy for what the program was doing."""
    activity = activities.activity_of(error) or ""
    when = f" while {activity}" if activity else ""
    remedy = _MEMORY_REMEDIES.get(activity)
    return [
        (_GPU_MEMORY, f"The GPU's memory has run out{when}", remedy or _GPU_REMEDY),
        (_HOST_MEMORY, f"The host's memory has run out{when}", remedy or _HOST_REMEDY),
    ]


def _unusable_file(error: OSError) -> RunError | None:
    if not isinstance(error.filename, str | bytes | os.PathLike):
        return None
    name = printable(os.fsdecode(error.filename))
    remedy = _FILE_REMEDIES.get(error.errno or 0, _FILE_REMEDY)
    return RunError(f"{name} cannot be used: {error.strerror}.\n{remedy}")


def _too_deep(error: RecursionError) -> RunError:
    """Explain a `RecursionError`. Naming the function helps to tell a deep input from a bug."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    place = ""
    if frames:
        innermost = frames[-1]
        place = f" in {innermost.f_globals.get('__name__')}.{innermost.f_code.co_name}"
    return RunError(
        f"A file or a folder is nested too deeply to be read (RecursionError{place}).\n"
        "Check that the command names the right files. If none of them is deeply nested, this is "
        "a bug: please report it with this message."
    )

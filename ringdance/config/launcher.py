"""Reads the rank and the job's size from the launcher's variables, without starting any library."""

import os

from ringdance.utils import UserError

# Slurm's step size, not SLURM_NTASKS: a lone process in a large allocation sees that one too.
_SIZE_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "HOROVOD_SIZE",
    "PMI_SIZE",
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "HOROVOD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "RANK",
    "SLURM_PROCID",
)


def _innermost(names: tuple[str, ...]) -> tuple[str, int] | None:
    """Return the first of these variables that holds a number, and that number.

    Slurm's come last in the lists, so that a launcher started inside a Slurm step overrules it.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun starts no other launcher.
        names = tuple(name for name in names if name in ("WORLD_SIZE", "RANK"))
    for name in names:
        value = os.environ.get(name, "")
        if value.isdigit():
            return name, int(value)
    return None


def launcher_rank() -> int:
    """Return this process's rank according to the launcher, or 0 if there is no launcher."""
    found = _innermost(_RANK_VARIABLES)
    if found is None or _innermost(_SIZE_VARIABLES) is None:
        return 0
    _, rank = found
    return rank


def launcher_size() -> int:
    """Return the number of processes that the launcher started, or 1 if there is no launcher."""
    _, size = _innermost(_SIZE_VARIABLES) or ("", 1)
    return size


def refuse_lone_ranks(group_size: int) -> None:
    """Raise a `UserError` if the launcher started several processes that are not connected.

    Each would believe that it is alone, so all would train and write the same files.
    """
    variable, size = _innermost(_SIZE_VARIABLES) or ("", 1)
    if size > 1 and group_size == 1:
        raise UserError(
            f"The launcher started {size} processes ({variable}={size}), but this one has no "
            "connection to the others.\n"
            "For several ranks, start main.py under torchrun, or main_horovod.py under horovodrun, "
            "mpirun or srun --mpi=pmix, with Horovod built for that MPI (`ringdance doctor` shows "
            "which). "
            f"For independent runs, unset {variable}."
        )

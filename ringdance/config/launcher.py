"""What the launcher's variables say, before any library has been asked."""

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
    """The first of `names` that is set: a launcher started inside a Slurm step overrules it."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun starts no other launcher.
        names = tuple(name for name in names if name in ("WORLD_SIZE", "RANK"))
    return next(((n, int(os.environ[n])) for n in names if os.environ.get(n, "").isdigit()), None)


def launcher_rank() -> int:
    found = _innermost(_RANK_VARIABLES)
    return found[1] if found and _innermost(_SIZE_VARIABLES) else 0


def launcher_size() -> int:
    return (_innermost(_SIZE_VARIABLES) or ("", 1))[1]


def refuse_lone_ranks(group_size: int) -> None:
    """Copies that each believe they are alone would all train, and all write the same files."""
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

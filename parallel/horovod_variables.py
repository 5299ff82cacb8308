"""The environment variables with which Horovod starts: their defaults, and agreeing on them."""

import os
from typing import Any

from .mpi_buffers import CUDA_AWARE_VARIABLE

DYNAMIC_SETS = "HOROVOD_DYNAMIC_PROCESS_SETS"

# Where ranks differ in one of Horovod's, their threads make different MPI calls and hang. The cycle
# is the exception: there the slowest rank would set the pace.
_SAME_ON_ALL_RANKS = (
    DYNAMIC_SETS,
    "HOROVOD_ADASUM_MPI_CHUNK_SIZE",
    "HOROVOD_AUTOTUNE",
    "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE",
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES",
    "HOROVOD_CACHE_CAPACITY",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_CYCLE_TIME",
    "HOROVOD_DISABLE_GROUP_FUSION",
    "HOROVOD_FUSION_THRESHOLD",
    "HOROVOD_HIERARCHICAL_ALLGATHER",
    "HOROVOD_HIERARCHICAL_ALLREDUCE",
    "HOROVOD_NUM_NCCL_STREAMS",
    "HOROVOD_TIMELINE",
    "HOROVOD_TORUS_ALLREDUCE",
    CUDA_AWARE_VARIABLE,
)


def tuned_variables(
    on_gpus: bool, on_gloo: bool, sums_gradients: bool, sums_in_layers: bool
) -> dict[str, str]:
    """The defaults for such a job. Horovod's cycle is in milliseconds, and 1 unless it is set."""
    variables = {
        # Open MPI otherwise spins in Horovod's thread, and takes half of a busy core.
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # What Horovod fuses depends on timing, and rounding would follow. Our buckets are fixed.
        "HOROVOD_FUSION_THRESHOLD": "0",
    }
    if on_gpus:
        if on_gloo and sums_in_layers:
            # Without MPI each layer's sum needs Horovod's thread, so that thread must not sleep.
            variables["HOROVOD_CYCLE_TIME"] = "0"
    elif sums_gradients or on_gloo:
        # On CPUs each wake-up of Horovod's thread interrupts the arithmetic. Longer cycles than
        # this delay the last bucket by more than they save.
        variables["HOROVOD_CYCLE_TIME"] = "2"
    else:
        # The thread asks all ranks for work in every cycle, which takes some 4% of a slow link.
        variables["HOROVOD_CYCLE_TIME"] = "200"
    return variables


def adopt_first_ranks_variables(communicator: Any) -> None:
    """Set or unset each variable as it is on rank 0. All ranks call it, before `hvd.init`.

    Hosts may come to different defaults, and mpirun passes the user's variables only to the ranks
    on its own host.
    """
    own = {name: os.environ.get(name) for name in _SAME_ON_ALL_RANKS}
    for name, value in communicator.bcast(own).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

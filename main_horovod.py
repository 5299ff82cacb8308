"""Train with Horovod.

    horovodrun -np N python main_horovod.py [DATA] [FLAGS]
    mpirun -np N --bind-to none python main_horovod.py [DATA] [FLAGS]
    srun --mpi=pmix python main_horovod.py [DATA] [FLAGS]

This script starts MPI and Horovod, and ends all ranks if one fails. The trainer is the one that
main.py runs. The steps of a Horovod program are in these places:

    hvd.init                     ringdance/runtime/joining.py      join_horovod
    pinning the device           ringdance/runtime/device.py       take_hardware
    scaling the rate             ringdance/config/resolve.py      _resolve_rate
    warm-up                      ringdance/optim/schedule.py     learning_rate
    broadcasting parameters      ringdance/training/network.py      build_network
    broadcasting the optimizer   ringdance/training/preparation.py  _start_and_batches
    allreduce of gradients       parallel/allreduce.py              GradientReducer
    allreduce of metrics         ringdance/training/report.py, evaluation.py
    saving on rank 0             ringdance/training/checkpoints.py  Checkpoints.save
"""

import functools
import sys
from collections.abc import Sequence

from ringdance.config.flags import parse_flags
from ringdance.runtime.failures import report_unconnected
from ringdance.runtime.joining import join_horovod
from ringdance.training import job
from ringdance.utils import RunError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        flags = parse_flags(arguments)
    except RunError as error:
        return report_unconnected(error)
    return job.train(flags, functools.partial(join_horovod, flags))


if __name__ == "__main__":
    sys.exit(main())

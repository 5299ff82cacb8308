"""Train with Horovod.

    horovodrun -np N python main_horovod.py [DATA] [FLAGS]
    mpirun -np N --bind-to none python main_horovod.py [DATA] [FLAGS]

This script starts MPI and Horovod, and ends all ranks if one fails. The trainer is the one that
main.py runs. The steps of a Horovod program are in these places:

    pinning the device           ringdance/training/device.py       take_hardware
    scaling the rate             ringdance/training/resolve.py      _resolve_rate
    warm-up                      ringdance/training/schedule.py     learning_rate
    broadcasting parameters      ringdance/training/network.py      build_network
    broadcasting the optimizer   ringdance/training/run.py          _prepare
    allreduce of gradients       parallel/allreduce.py              GradientReducer
    allreduce of metrics         ringdance/training/report.py, evaluation.py
    saving on rank 0             ringdance/training/checkpoints.py  Checkpoints.save
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ringdance.training.failures import report_unconnected, run_guarded
from ringdance.training.flags import parse_flags
from ringdance.training.launcher import refuse_lone_ranks
from utils import RunError

if TYPE_CHECKING:
    from parallel import Group


def _join_ranks() -> "Group":
    from parallel.horovod_group import HorovodUnavailable, start_horovod

    try:
        group = start_horovod()
    except HorovodUnavailable as cause:
        raise RunError(
            f"Horovod or MPI cannot be loaded: {cause}.\n"
            "Build them with scripts/install.sh (add --rebuild if that was done before), and use "
            ".venv/bin/python. To train on one device without them, run main.py."
        ) from cause
    try:
        refuse_lone_ranks(group.size)
    except RunError:
        group.close()
        raise
    return group


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        flags = parse_flags(arguments)
        group = _join_ranks()
    except RunError as error:
        return report_unconnected(error)

    def train() -> None:
        from ringdance.training.run import run  # Guarded too: it may fail on one host alone.

        run(flags, group)

    return run_guarded(group, train)


if __name__ == "__main__":
    sys.exit(main())

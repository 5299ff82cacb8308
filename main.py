"""Train on one device, or on torch.distributed. Needs neither Horovod nor MPI.

python main.py [DATA] [FLAGS]
torchrun --nproc-per-node N main.py [DATA] [FLAGS]
"""

import sys
from collections.abc import Sequence

from ringdance.config.flags import parse_flags
from ringdance.runtime.failures import report_unconnected
from ringdance.training.launch import launch_on_each_gpu, launch_on_torch
from ringdance.utils import RunError


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as the flags say, and return the exit code."""
    try:
        flags = parse_flags(arguments)
        if "launch" in flags and flags["launch"].multiprocessing_distributed:
            return launch_on_each_gpu(flags)
    except RunError as error:
        return report_unconnected(error)
    return launch_on_torch(flags)


if __name__ == "__main__":
    sys.exit(main())

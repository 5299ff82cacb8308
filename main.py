"""Train on one device. Needs neither Horovod nor MPI.

python main.py [DATA] [FLAGS]
"""

import sys
from collections.abc import Sequence

from ringdance.training.failures import report_unconnected, run_guarded
from ringdance.training.flags import parse_flags
from ringdance.training.launcher import refuse_lone_ranks
from utils import RunError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        flags = parse_flags(arguments)
        refuse_lone_ranks(group_size=1)
    except RunError as error:
        return report_unconnected(error)

    # torch takes seconds to import, which --help and a mistyped flag should not wait for.
    from parallel import SoloGroup
    from ringdance.training.run import run

    group = SoloGroup()
    return run_guarded(group, lambda: run(flags, group))


if __name__ == "__main__":
    sys.exit(main())

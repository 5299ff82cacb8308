"""Train with Horovod.

    horovodrun -np N python main_horovod.py [DATA] [FLAGS]
    mpirun -np N --bind-to none python main_horovod.py [DATA] [FLAGS]
    srun --mpi=pmix python main_horovod.py [DATA] [FLAGS]

Every rank runs this script. The steps of a Horovod program are numbered in its comments.
"""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ringdance.config.flags import parse_flags
from ringdance.config.resolve import Ranks
from ringdance.config.settings import Overrides
from ringdance.runtime.failures import report_unconnected
from ringdance.runtime.joining import join_horovod
from ringdance.training.launch import launch
from ringdance.utils import RunError

if TYPE_CHECKING:
    from ringdance.parallel import Group


def main(arguments: Sequence[str] | None = None) -> int:
    """Start Horovod and train. Returns the exit code. If one rank fails or stalls, all end."""
    try:
        flags = parse_flags(arguments)
    except RunError as error:
        return report_unconnected(error)
    # 1. Initialise Horovod: hvd.init() on MPI's communicator, or on Gloo.
    init_horovod = functools.partial(join_horovod, flags)
    return launch(flags, init_horovod, work=train)


def train(flags: Overrides, group: "Group") -> int:
    """Train on this rank. `group.rank` is hvd.rank(), and `group.size` is hvd.size()."""
    # These load torch, which takes seconds that --help should not wait for.
    from ringdance.strategies import choose_strategy
    from ringdance.training.job import build_step, open_job, open_output, pin_device, plan_run
    from ringdance.training.model import broadcast_parameters, build_model
    from ringdance.training.output import NoOutput
    from ringdance.training.probing import make_trainer
    from ringdance.training.run import run_trainer

    with open_job(flags, group) as job:
        # 2. Pin this process to the GPU of its local rank.
        device = pin_device(job)

        # 3. Save checkpoints and logs on rank 0 alone.
        output = open_output(job) if group.rank == 0 else NoOutput()

        # 4. Scale the batch and the learning rate by the number of ranks, and split the data.
        ranks = Ranks(count=group.size, adasum_averaged=group.adasum_averaged_ranks(device))
        plan, batches = plan_run(job, output, ranks, device)

        # 5. Broadcast rank 0's parameters, so that all ranks start from the same weights.
        model = build_model(plan, batches, group, device)
        broadcast_parameters(model, group)

        # 6. Allreduce the gradients during backward, unless --strategy names another way.
        allreduce = choose_strategy(plan.settings, job.options, group.size)
        step = build_step(job, plan, batches, model, allreduce)

        # 7. Broadcast rank 0's optimizer state, if it has read one from a checkpoint.
        trainer = make_trainer(job, plan, batches, step, output)
        trainer.broadcast_optimizer_state()

        # 8. Train. The losses and the validation scores are allreduced as sums.
        return run_trainer(trainer).exit_code


if __name__ == "__main__":
    sys.exit(main())

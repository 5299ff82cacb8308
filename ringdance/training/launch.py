"""From the command line to an exit code. It imports no torch, so a mistyped flag fails at once."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringdance.config.foreign_flags import Launch
from ringdance.config.settings import Overrides, Stopping, pick
from ringdance.runtime.imports import lasting_imports
from ringdance.runtime.joining import join_torch
from ringdance.runtime.rendezvous import find_rendezvous
from ringdance.runtime.signals import stop_signals
from ringdance.runtime.supervisor import Join, supervised
from ringdance.runtime.watchdog import Watchdog
from ringdance.utils import quietly, say

if TYPE_CHECKING:
    from ringdance.parallel import Group

Work = Callable[[Overrides, "Group"], int]
"""What each rank does once the ranks are connected. It returns the exit code."""


def _run(flags: Overrides, group: "Group") -> int:
    from ringdance.training.run import run  # Here, since the import may fail on one host alone.

    return run(flags, group)


def launch(flags: Overrides, join: Join, is_spawned: bool = False, work: Work = _run) -> int:
    """Connect the ranks by `join`, and do `work` on this one. Returns the exit code.

    Signals stop the run at a checkpoint, and a failure or a stall of any rank ends all of them.
    """
    stall_seconds = Stopping(**pick(flags, Stopping)).stall_timeout

    def import_and_work(group: "Group") -> int:
        # torch's optimizers import this when the first is made. Here all ranks do so at once.
        with lasting_imports("torch._dynamo"):
            importlib.import_module("torch._dynamo")
        return work(flags, group)

    with quietly(flags.get("quiet", False)):
        return supervised(join, import_and_work, stall_seconds, is_spawned)


def launch_on_torch(flags: Overrides, per_node: int = 1, place: int = 0) -> int:
    """Train as one of the node's `per_node` ranks, or alone if no launcher has started others."""
    wanted, on_cpus = flags.get("launch", Launch()), flags.get("device") == "cpu"

    def join(watchdog: Watchdog) -> "Group":
        meeting = find_rendezvous(wanted, per_node, place)
        return join_torch(meeting, wanted.dist_backend, on_cpus, watchdog)

    return launch(flags, join, is_spawned=per_node > 1)


def launch_on_each_gpu(flags: Overrides, count: int | None = None) -> int:
    """Start one rank for each GPU of this node, as --multiprocessing-distributed asks."""
    import torch.multiprocessing

    if count is None:
        count = _ranks_of_this_node(flags)
    if count < 2:
        return launch_on_torch(flags)
    find_rendezvous(flags.get("launch", Launch()), count)  # So that a mistake is reported once.
    ranks = torch.multiprocessing.start_processes(_spawned, (flags, count), count, join=False)

    def pass_on(number: int, _: object) -> None:
        for process in ranks.processes:
            with contextlib.suppress(OSError):
                if process.is_alive():
                    os.kill(process.pid, number)

    for number in stop_signals():
        signal.signal(number, pass_on)
    try:
        while not ranks.join(grace_period=3):
            pass
    except torch.multiprocessing.ProcessExitedException as ended:
        if ended.exit_code < 0:
            say(f"error: Local {ended}.\n--resume goes on from the last save.", sys.stderr)
        return max(1, ended.exit_code)
    return 0


def _ranks_of_this_node(flags: Overrides) -> int:
    from ringdance.runs.early_settings import typed_settings
    from ringdance.runtime.device import refuse_unseen_gpus
    from ringdance.runtime.gpu_problems import usable_gpu_count

    if typed_settings(flags).get("device") == "cpu":
        return 0
    # Here already: this node would start too few ranks, and the others would wait for the rest.
    refuse_unseen_gpus()
    return usable_gpu_count()


def _spawned(place: int, flags: Overrides, per_node: int) -> None:
    sys.exit(launch_on_torch(flags, per_node, place))

"""A process's life around its work: signals, the watchdog, the group of ranks, the exit code."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringdance.config.foreign_flags import Launch
from ringdance.config.settings import Overrides, Stopping, pick
from ringdance.runtime.ancestry import Lineage
from ringdance.runtime.failures import INTERRUPTED_EARLY, report_unconnected, run_guarded
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.joining import join_torch
from ringdance.runtime.rendezvous import find_rendezvous
from ringdance.runtime.signals import catching_signals, keeping_signals, stop_signals
from ringdance.runtime.watchdog import Watchdog
from ringdance.utils import RunError, say

if TYPE_CHECKING:
    from ringdance.parallel import Group

Join = Callable[[Watchdog], "Group"]


def supervised(
    join: Join, work: Callable[["Group"], object], stall_seconds: float, is_spawned: bool = False
) -> int:
    HEARTBEAT.reset()
    HEARTBEAT.stall_seconds = stall_seconds
    with catching_signals() as new_signals, Watchdog(new_signals, Lineage(is_spawned)) as watchdog:
        try:
            with keeping_signals():
                group = join(watchdog)
        except RunError as error:
            failure = error
        except KeyboardInterrupt:
            say(INTERRUPTED_EARLY, sys.stderr)
            os._exit(1)  # A library that is half started may hang at exit.
        else:

            def watched() -> object:
                watchdog.attach(group)
                return work(group)

            return run_guarded(group, watched, watchdog.detach)
    return report_unconnected(failure)  # Outside, where the launcher's signal ends it in silence.


def train(flags: Overrides, join: Join, is_spawned: bool = False) -> int:
    def work(group: "Group") -> int:
        from ringdance.training.run import run  # Guarded too: it may fail on one host alone.

        return run(flags, group)

    return supervised(join, work, Stopping(**pick(flags, Stopping)).stall_timeout, is_spawned)


def train_on_torch(flags: Overrides, per_node: int = 1, place: int = 0) -> int:
    """As one of the node's `per_node` ranks, or alone if no launcher has started others."""
    launch, on_cpus = flags.get("launch", Launch()), flags.get("device") == "cpu"

    def join(watchdog: Watchdog) -> "Group":
        meeting = find_rendezvous(launch, per_node, place)
        return join_torch(meeting, launch.dist_backend, on_cpus, watchdog)

    return train(flags, join, is_spawned=per_node > 1)


def train_on_each_gpu(flags: Overrides, count: int | None = None) -> int:
    """--multiprocessing-distributed: this process is the launcher of its node's ranks."""
    import torch.multiprocessing

    if count is None:
        count = _ranks_of_this_node(flags)
    if count < 2:
        return train_on_torch(flags)
    find_rendezvous(flags.get("launch", Launch()), count)  # To refuse a mistake once.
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
    sys.exit(train_on_torch(flags, per_node, place))

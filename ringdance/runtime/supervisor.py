"""A process's life around its work: signals, the watchdog, the group of ranks, the exit code."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringdance.runtime.ancestry import Lineage
from ringdance.runtime.failures import INTERRUPTED_EARLY, report_unconnected, run_guarded
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.imports import lasting_imports
from ringdance.runtime.launch_reports import report_signal
from ringdance.runtime.signals import catching_signals, keeping_signals
from ringdance.runtime.watchdog import Watchdog
from ringdance.utils import RunError, say

if TYPE_CHECKING:
    from ringdance.parallel import Group

Join = Callable[[Watchdog], "Group"]
"""Connects this process to the other ranks."""


def supervised(
    join: Join, work: Callable[["Group"], object], stall_seconds: float, is_spawned: bool = False
) -> int:
    """Join the ranks, do `work` under the watchdog, and return this process's exit code.

    A failure is printed once, and ends all ranks.
    """
    HEARTBEAT.reset()
    HEARTBEAT.stall_seconds = stall_seconds
    with catching_signals() as new_signals, Watchdog(new_signals, Lineage(is_spawned)) as watchdog:
        try:
            with keeping_signals(), lasting_imports("torch"):
                group = join(watchdog)
        except RunError as error:
            failure = error
        except KeyboardInterrupt:
            say(INTERRUPTED_EARLY, sys.stderr)
            report_signal()
            os._exit(1)  # A library that is half started may hang at exit.
        else:

            def watched() -> object:
                watchdog.attach(group)
                return work(group)

            return run_guarded(group, watched, watchdog.detach)
    return report_unconnected(failure)  # Outside, where the launcher's signal ends it in silence.

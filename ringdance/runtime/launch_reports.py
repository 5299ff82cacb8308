"""What passes between a rank and `ringdance launch`: a briefing at its start, and its reports.

A rank keeps its report in a small file, which the guard of its host reads and passes on. Under
any other launcher there is no briefing, and the functions here do nothing.
"""

import contextlib
import functools
import json
import os
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ringdance.config.launcher import launcher_rank
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.utils import RunError, UserError, first_line

BRIEFING_VARIABLE = "RINGDANCE_LAUNCH_BRIEFING"

Outcome = Literal["done", "out_of_time", "interrupted", "mistake", "diverged", "error", "stall"]
"""How a rank has ended. After the first three, the run is saved. The next two would recur."""


class Diverged(RunError):
    """The model gives NaN or infinity. A run is exact, so it would do so again after a restart."""


class Briefing(NamedTuple):
    """What a launch tells its ranks.

    Attributes:
        attempt: Counts the starts of the ranks.
        planned_ranks: The value of -np. A new run scales for it, however many hosts answer.
        run_id: The ID of a new run, which stays the same if it has to begin twice.
        report_folders: Those of all guards. A rank takes the one that names its host.
    """

    attempt: int
    planned_ranks: int
    run_id: str
    report_folders: list[str]


class Report(NamedTuple):
    """A rank's state. `step` is 0 until it has taken one. `culprits` are the ranks that stalled."""

    rank: int
    process: int
    step: int = 0
    can_stop: bool = False
    last_save: str | None = None
    outcome: Outcome | None = None
    cause: str = ""
    culprits: Sequence[int] = ()


@functools.cache
def briefing() -> Briefing | None:
    """Return this rank's briefing. Programs that the rank starts do not inherit it."""
    text = os.environ.pop(BRIEFING_VARIABLE, None)
    return Briefing(*json.loads(text)) if text else None


def report_folder_prefix() -> str:
    """Return how the name of this host's folder begins. Hosts may share their TMPDIR."""
    return f"ringdance-launch@{socket.gethostname()}@"


class _Reporter:
    """Both the watchdog and the main thread write the file."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._report = Report(launcher_rank(), os.getpid())

    def write(self, outcome: Outcome | None, cause: str, culprits: Sequence[int]) -> None:
        with self._lock:
            report = self._report._replace(
                step=HEARTBEAT.step, can_stop=HEARTBEAT.can_stop, last_save=HEARTBEAT.last_save
            )
            if outcome:
                report = report._replace(outcome=outcome, cause=cause, culprits=culprits)
            self._report = report
            with contextlib.suppress(OSError):  # The launch then takes this rank for frozen.
                self._file.with_suffix(".partial").write_text(json.dumps(report))
                self._file.with_suffix(".partial").replace(self._file)


@functools.cache
def _reporter() -> _Reporter | None:
    told = briefing()
    if not told:
        return None
    for folder in map(Path, told.report_folders):
        if folder.name.startswith(report_folder_prefix()) and folder.is_dir():
            return _Reporter(folder / f"{told.attempt}-{launcher_rank()}.json")
    return None


def report(outcome: Outcome | None = None, cause: str = "", culprits: Sequence[int] = ()) -> None:
    """Show that this rank is alive, or with an `outcome` how it ends."""
    reporter = _reporter()
    if reporter:
        reporter.write(outcome, first_line(cause), culprits)


def report_signal() -> None:
    """Report that a signal ends this rank unsaved. mpirun sends one when another rank has died."""
    report("error", f"Ended by {HEARTBEAT.stop_cause}")


def report_error(error: BaseException) -> None:
    """Report the error that ends this rank, and whether a restart could get past it."""
    cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
    if isinstance(error, UserError):
        report("mistake", cause)
    else:
        report("diverged" if isinstance(error, Diverged) else "error", cause)

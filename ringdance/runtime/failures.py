"""Ends a failed job with one message, the right exit code, and no rank left waiting."""

import contextlib
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from ringdance.config.launcher import launcher_rank
from ringdance.runtime.activities import PREPARING, during
from ringdance.runtime.known_errors import explained
from ringdance.runtime.launch_reports import report_error, report_signal
from ringdance.utils import RunError, say

if TYPE_CHECKING:
    from ringdance.parallel import Group

T = TypeVar("T")
_FIRST_RANK_LEAD_SECONDS = 10
INTERRUPTED_EARLY = "Interrupted. --resume goes on from the last checkpoint."


class AgreedFailure(Exception):
    """Carries a `RunError` that all ranks raise at the same point, so they can exit cleanly."""

    def __init__(self, error: RunError) -> None:
        super().__init__(str(error))
        self.error = error


@contextlib.contextmanager
def fail_together(group: "Group") -> Iterator[None]:
    """Raise an `AgreedFailure` on all ranks if the block raises a `RunError` on any of them.

    All ranks must enter the block. It must contain no collective, because a rank that has failed
    would skip that. The error of the lowest rank that failed is the one reported.
    """
    own: RunError | None = None
    try:
        yield
    except RunError as error:
        own = error
    outcomes = group.allgather_object((socket.gethostname(), own))
    for rank, (host, failure) in enumerate(outcomes):
        if failure:
            where = f"On rank {rank} ({host}): " if rank else ""
            raise AgreedFailure(type(failure)(f"{where}{failure}")) from own


def from_first_rank(group: "Group", work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its error. All ranks must call it."""
    result = None
    with fail_together(group):
        if group.rank == 0:
            result = work()
    return group.broadcast_object(result)


def report_unconnected(error: RunError) -> int:
    """Print an error of ranks that cannot talk to each other, and return the exit code."""
    if launcher_rank():
        # Rank 0 most likely has the same failure, and its exit makes the launcher end this rank.
        time.sleep(_FIRST_RANK_LEAD_SECONDS)
    say(f"error: {error}", sys.stderr)
    report_error(error)
    return error.exit_code


def _exit_code_of(group: "Group", work: Callable[[], object]) -> int:
    try:
        with during(PREPARING):  # All later work notes an activity of its own.
            result = work()
    except AgreedFailure as agreed:
        if group.rank == 0:
            say(f"error: {agreed.error}", sys.stderr)
        report_error(agreed.error)
        return agreed.error.exit_code
    return result if isinstance(result, int) else 0


def run_guarded(
    group: "Group", work: Callable[[], object], before_closing: Callable[[], object] = tuple
) -> int:
    """Do `work` on this rank, close the group, and return the exit code. All ranks must call it.

    If `work` returns an integer, that is the exit code. An exception that the other ranks do not
    know of aborts the whole job. `before_closing` is called once all ranks have finished.
    """
    try:
        exit_code = _exit_code_of(group, work)
        group.barrier()  # The first rank to exit may get the others killed.
        before_closing()
    except KeyboardInterrupt:
        say(INTERRUPTED_EARLY, sys.stderr)
        report_signal()
        group.abort(1)
    except BaseException as raised:  # Even on SystemExit, the others would wait for ever.
        error = raised if isinstance(raised, RunError) else explained(raised)
        if error and group.size == 1:
            return report_unconnected(error)
        if error:
            say(f"error on rank {group.rank} ({socket.gethostname()}): {error}", sys.stderr)
            report_error(error)
            group.abort(error.exit_code)
        where = f"rank {group.rank} of {group.size} ({socket.gethostname()})"
        say(f"error on {where}:\n{traceback.format_exc()}", sys.stderr)
        report_error(raised)
        group.abort(1)
    group.close()
    return exit_code

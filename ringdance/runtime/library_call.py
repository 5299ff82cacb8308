"""The ranks and the process's state for a call of `ringdance.train` from a user's program.

Such a call raises where a script of ringdance's would exit, and it may be repeated. MPI can start
only once in a process, so the ranks connect in the first call and part when the program ends.
"""

import atexit
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

import torch

from ringdance.config.launcher import launcher_size
from ringdance.config.settings import Overrides, Stopping, pick
from ringdance.data.seeding import keeping_random_state
from ringdance.parallel import Group, SoloGroup
from ringdance.runtime.ancestry import Lineage
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.joining import join_as_launched
from ringdance.runtime.known_errors import explained
from ringdance.runtime.signals import catching_signals, keeping_signals
from ringdance.runtime.watchdog import Watchdog
from ringdance.utils import RunError, UserError, say


class _Connection:
    """This process's one connection to the other ranks."""

    def __init__(self) -> None:
        self._group: Group | None = None
        self._has_failed_alone = False

    @contextlib.contextmanager
    def watched(self, flags: Overrides, watchdog: Watchdog) -> Iterator[Group]:
        """Give the group, which the watchdog guards during this block."""
        if self._has_failed_alone:
            raise RunError(
                "An earlier call failed on this rank alone, so the ranks are out of step.\n"
                "Let the program end, and launch it again."
            )
        if self._group is None:
            _refuse_callers_connection()
            with keeping_signals():
                self._group = join_as_launched(watchdog, flags, for_one_run=False)
            atexit.register(self._close)
        self._has_failed_alone = True  # Until all ranks are known to have left the block.
        _meet(self._group, is_ending=False)
        watchdog.attach(self._group)
        try:
            yield self._group
        except AgreedFailure:
            self._leave_together(self._group, watchdog)
            raise
        self._leave_together(self._group, watchdog)

    def _leave_together(self, group: Group, watchdog: Watchdog) -> None:
        group.barrier()
        watchdog.detach()
        signal.alarm(0)  # The watchdog expects the process to end now, but the program goes on.
        self._has_failed_alone = False

    def _close(self) -> None:
        assert self._group is not None
        if self._has_failed_alone:
            self._group.abort(1)  # The others wait in a collective that will never end.
        try:
            _meet(self._group, is_ending=True)  # The first rank to exit may get the others killed.
        except RunError as error:
            say(f"error: {error}", sys.stderr)
            self._group.abort(1)
        self._group.close()


def _meet(group: Group, is_ending: bool) -> None:
    """Wait until all ranks begin a call, or until all end the program. Anything else would hang."""
    endings = group.allgather_object(is_ending)
    if any(endings) and not all(endings):
        raise RunError(
            f"The program has ended on rank {endings.index(True)}, while rank "
            f"{endings.index(False)} calls ringdance again.\nLet all ranks make the same calls of "
            "train and evaluate. If an exception has ended that rank, it is shown above."
        )


_CONNECTION = _Connection()
_RUNNING = threading.Lock()


def _refuse_callers_connection() -> None:
    """Exact resume and the watchdog need settings that take effect only while the ranks connect."""
    horovod = sys.modules.get("horovod.torch")
    if horovod and hasattr(horovod, "is_initialized") and horovod.is_initialized():
        call = "hvd.init()"
    elif torch.distributed.is_available() and torch.distributed.is_initialized():
        call = "init_process_group()"
    else:
        return
    raise UserError(
        f"This program has called {call}, but ringdance connects the ranks itself.\n"
        "Leave that call out. The result and a callback's argument have this process's rank."
    )


@contextlib.contextmanager
def ranks_for_call(flags: Overrides) -> Iterator[Group]:
    """Give the launcher's ranks, or this process alone. Known failures become `RunError`s."""
    with (
        _only_call(flags),
        _raising_plainly(),
        _keeping_torch_state(),
        catching_signals() as new_signals,
    ):
        if launcher_size() == 1:
            # With no watchdog, which would end the whole program, or a notebook's kernel.
            yield SoloGroup()
            return
        with (
            Watchdog(new_signals, Lineage(False)) as watchdog,
            _CONNECTION.watched(flags, watchdog) as group,
        ):
            yield group


@contextlib.contextmanager
def _only_call(flags: Overrides) -> Iterator[None]:
    """A process has one heartbeat, one set of signal handlers and one random state."""
    if not _RUNNING.acquire(blocking=False):
        raise UserError(
            "train or evaluate was called while another call is running in this process.\n"
            "Call it after that one has returned. A callback can score run.model itself."
        )
    try:
        HEARTBEAT.reset()
        HEARTBEAT.stall_seconds = Stopping(**pick(flags, Stopping)).stall_timeout
        yield
    finally:
        _RUNNING.release()


@contextlib.contextmanager
def _raising_plainly() -> Iterator[None]:
    try:
        yield
    except AgreedFailure as agreed:
        raise agreed.error from None
    except RunError:
        raise
    except Exception as error:
        known = explained(error)
        if known is None:
            raise
        raise known from error


@contextlib.contextmanager
def _keeping_torch_state() -> Iterator[None]:
    """A run sets these for the whole process, and the caller's own code should not notice."""
    threads, tunes_cudnn = torch.get_num_threads(), torch.backends.cudnn.benchmark
    try:
        # Training needs gradients, also where the caller has switched them off.
        with keeping_random_state(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = tunes_cudnn

"""A thread that ends the job when a rank stalls, or stops it when its launcher has gone."""

import contextlib
import faulthandler
import itertools
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn, Self

from ringdance.runtime.ancestry import Lineage
from ringdance.runtime.heartbeat import CONNECTING, HEARTBEAT
from ringdance.runtime.launch_reports import report
from ringdance.runtime.stalls import RankStatus, StallDetector, StallReport, main_threads_place
from ringdance.utils import printable, say

if TYPE_CHECKING:
    from ringdance.parallel import Group, Notices

LEAST_CONNECTING_SECONDS = 60
_MOST_CONNECTING_SECONDS = 10**6  # Libraries keep timeouts as integers, which can overflow.
CONNECTING_REMEDY = (
    "Check that all ranks were started, and that the hosts reach each other. Where they have "
    "several interfaces, name one: horovodrun --network-interface eth0, mpirun --mca "
    "btl_tcp_if_include eth0, or GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME under torchrun."
)
_TICK_SECONDS = 0.25
_LOOKS_FOR_SIGNALS_PER_TICK = 5  # Open MPI 5 kills a rank a quarter of a second after SIGTERM.
_HEARTBEAT_SECONDS = 0.5
_MOST_HEARTBEATS_PER_SECOND = 256  # Of all ranks together, since rank 0 reads them all.
_ORPHAN_SECONDS = 9  # To stop and save, once the launcher has gone.
_SILENCE_AFTER_SIGTERM_SECONDS = 8  # A launcher sends it when a rank has died.
# Before training, the main thread has this long to leave a library and handle a signal.
_UNHANDLED_SIGNAL_SECONDS = 3
_LATER_REPORTER_SECONDS = 3
_ABORT_SECONDS, _CLOSING_SECONDS = 3, 60


class Watchdog:
    """Watches the job from a background thread, and ends it with an error if a rank stalls.

    Rank 0 watches all ranks, and the others only check that rank 0 is alive. Use it as a context
    manager. `new_signals` returns the names of the signals that have arrived since its last call.
    """

    def __init__(self, new_signals: Callable[[], list[str]], lineage: Lineage) -> None:
        self._new_signals, self._lineage = new_signals, lineage
        self._group: Group | None = None
        self._stalls, self._numbers = StallDetector(), itertools.count()
        self._received: queue.SimpleQueue[tuple[int, RankStatus]] = queue.SimpleQueue()
        self._ending, self._leaving = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._messenger: threading.Thread | None = None
        # This clock stops while the process is suspended, so that Ctrl-Z is not taken for a stall.
        self._clock = 0.0
        # The job ends with the message that is the key, when the clock reaches the value.
        self._deadlines: dict[str, float] = {}
        self._got_sigterm = self._has_said_what_is_kept = False

    def __enter__(self) -> Self:
        report()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._ending.set()
        self._watcher.join()

    @property
    def connecting_seconds(self) -> float:
        """The time that the ranks have to connect: --stall-timeout, but at least a minute."""
        wanted = HEARTBEAT.stall_seconds or _MOST_CONNECTING_SECONDS
        return min(max(wanted, LEAST_CONNECTING_SECONDS), _MOST_CONNECTING_SECONDS)

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        """End the process if the ranks take longer than `connecting_seconds` in this block."""
        seconds = self.connecting_seconds
        message = f"The ranks did not connect within {seconds:g} s.\n{CONNECTING_REMEDY}"
        self._deadlines[message] = self._clock + seconds
        # For a library that holds the interpreter's lock while it hangs.
        faulthandler.dump_traceback_later(seconds + 15, exit=True, file=2)
        try:
            with HEARTBEAT.doing(CONNECTING, patient=True):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            del self._deadlines[message]

    def attach(self, group: "Group") -> None:
        """Start exchanging heartbeats with the other ranks. All ranks must call it."""
        notices = group.open_notices() if group.size > 1 else None
        statuses = group.allgather_object(self._own_status())
        for rank, status in enumerate(statuses):
            if notices and rank in notices.peers:
                self._received.put((rank, status))
        self._group = group
        if notices:
            self._messenger = threading.Thread(
                target=self._exchange_heartbeats, args=(notices,), daemon=True
            )
            self._messenger.start()

    def detach(self) -> None:
        """Stop exchanging heartbeats, so that the group can be closed.

        All ranks must call it, after a barrier.
        """
        self._leaving.set()
        # The launcher signals the ranks that exit last, which must not count as an interruption.
        HEARTBEAT.can_stop = True
        if self._group and self._messenger:
            signal.alarm(_CLOSING_SECONDS)  # No rank watches another from here on.
            self._messenger.join()
            self._group.barrier()

    def _own_status(self) -> RankStatus:
        waits_for_others, place = main_threads_place()
        return RankStatus(
            number=next(self._numbers),
            host=socket.gethostname(),
            process=os.getpid(),
            phase=HEARTBEAT.phase,
            is_patient=HEARTBEAT.is_patient,
            beats=HEARTBEAT.beats,
            waits_for_others=waits_for_others,
            place=place,
        )

    def _exchange_heartbeats(self, notices: "Notices") -> None:
        """Send and receive heartbeats. It needs its own thread: a broken network may block it."""
        size = self._group.size if self._group else 1
        interval_seconds = max(_HEARTBEAT_SECONDS, size / _MOST_HEARTBEATS_PER_SECOND)
        while not self._leaving.wait(interval_seconds):
            with contextlib.suppress(Exception):  # A lasting failure is reported as silence.
                messages = notices.trade(json.dumps(self._own_status()))
                for rank, text in messages.items():
                    self._received.put((rank, RankStatus(*json.loads(text))))

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._ending.wait(_TICK_SECONDS / _LOOKS_FOR_SIGNALS_PER_TICK):
            self._note_signals()
            now = time.monotonic()
            if now - before < _TICK_SECONDS:
                continue
            self._clock += min(now - before, 4 * _TICK_SECONDS)
            before = now
            report()
            self._note_launcher()
            stall = self._find_stall()
            if stall:
                self._end(stall)

    def _note_signals(self) -> None:
        for name in self._new_signals():
            self._got_sigterm |= name == "SIGTERM"
            if name != "SIGUSR1" and not HEARTBEAT.can_stop:
                message = f"Ended by {name}, before any step.\nNothing is lost: start it again."
                self._deadlines.setdefault(message, self._clock + _UNHANDLED_SIGNAL_SECONDS)
            elif name != "SIGUSR1":
                self._say_what_is_kept(name)

    def _say_what_is_kept(self, signal_name: str) -> None:
        """Name the last checkpoint at once: mpirun may kill this rank before its step ends."""
        if self._has_said_what_is_kept or self._leaving.is_set() or not HEARTBEAT.last_save:
            return
        self._has_said_what_is_kept = True
        self._lineage.say_while_stopping(
            f"\n{signal_name}: saving after this step. If the job is killed before that ends, "
            f"--resume goes on from {printable(HEARTBEAT.last_save)}."
        )

    def _note_launcher(self) -> None:
        if self._lineage.is_broken():
            HEARTBEAT.stop_cause = HEARTBEAT.stop_cause or "the end of the launcher"
            message = (
                "The launcher has gone, so this rank ends.\n--resume goes on from the last save."
            )
            seconds_to_save = _ORPHAN_SECONDS if HEARTBEAT.can_stop else 0
            self._deadlines.setdefault(message, self._clock + seconds_to_save)

    def _find_stall(self) -> StallReport | None:
        for message, deadline in self._deadlines.copy().items():
            if self._clock >= deadline:
                return StallReport(message, [])
        if self._group is None or self._leaving.is_set():
            return None
        rank = self._group.rank
        seconds = HEARTBEAT.stall_seconds or float("inf")
        self._stalls.hear(rank, self._own_status(), self._clock)
        while not self._received.empty():
            self._stalls.hear(*self._received.get(), self._clock)
        silence_seconds = seconds
        if self._got_sigterm:
            silence_seconds = min(seconds, _SILENCE_AFTER_SIGTERM_SECONDS)
        if rank > 1:
            # Rank 1 reports a silent rank 0 first, and one message is enough.
            silence_seconds += _LATER_REPORTER_SECONDS
        silent = self._stalls.silent(self._clock, silence_seconds)
        if silent:
            return silent
        hears_all_ranks = rank == 0 and (self._messenger is not None or self._group.size == 1)
        if hears_all_ranks:
            return self._stalls.stuck(self._clock, seconds)
        return None

    def _end(self, stall: StallReport) -> NoReturn:
        say(f"error: {stall.message}", sys.stderr)
        report("stall", stall.message, stall.ranks)
        here = socket.gethostname()
        self._lineage.kill_siblings(rank.process for rank in stall.culprits if rank.host == here)
        if stall.is_silence and any(rank.host != here for rank in stall.culprits):
            self._lineage.kill_mpi_daemon()
        if self._group and self._group.size > 1 and not self._leaving.is_set():
            signal.alarm(_ABORT_SECONDS)  # An abort may wait for the very host that is cut off.
            self._group.abort(1)
        os._exit(1)

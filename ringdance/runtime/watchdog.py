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
from ringdance.runtime.stalls import Notice, Stalls, Verdict, main_threads_place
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
_NOTICE_SECONDS = 0.5
_RANKS_PER_NOTICE_SECOND = 256  # Rank 0 reads them all.
_ORPHAN_SECONDS = 9  # To stop and save, once the launcher has gone.
_SILENCE_AFTER_SIGTERM_SECONDS = 8  # A launcher sends it when a rank has died.
_DEAF_SECONDS = 3  # For a main thread in a library to notice a signal, with nothing to save.
_LATER_REPORTER_SECONDS = 3
_ABORT_SECONDS, _CLOSING_SECONDS = 3, 60


class Watchdog:
    """Rank 0 judges all ranks, and the others judge only whether rank 0 still lives."""

    def __init__(self, new_signals: Callable[[], list[str]], lineage: Lineage) -> None:
        self._new_signals, self._lineage = new_signals, lineage
        self._group: Group | None = None
        self._stalls, self._numbers = Stalls(), itertools.count()
        self._heard: queue.SimpleQueue[tuple[int, Notice]] = queue.SimpleQueue()
        self._ending, self._leaving = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._messenger: threading.Thread | None = None
        # It stands still while the process does, so a suspended job is not a stalled one.
        self._clock = 0.0
        self._deadlines: dict[str, float] = {}
        self._got_sigterm = self._has_said_what_is_kept = False

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._ending.set()
        self._watcher.join()

    @property
    def connecting_seconds(self) -> float:
        wanted = HEARTBEAT.stall_seconds or _MOST_CONNECTING_SECONDS
        return min(max(wanted, LEAST_CONNECTING_SECONDS), _MOST_CONNECTING_SECONDS)

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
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
        """All ranks call it."""
        notices = group.open_notices() if group.size > 1 else None
        for rank, notice in enumerate(group.allgather_object(self._own_notice())):
            if notices and rank in notices.peers:
                self._heard.put((rank, notice))
        self._group = group
        if notices:
            self._messenger = threading.Thread(target=self._trade, args=(notices,), daemon=True)
            self._messenger.start()

    def detach(self) -> None:
        """All ranks call it, after a barrier. The group may then be closed."""
        self._leaving.set()
        HEARTBEAT.can_stop = True  # The launcher signals ranks that exit later, which is no news.
        if self._group and self._messenger:
            signal.alarm(_CLOSING_SECONDS)  # No rank watches another from here on.
            self._messenger.join()
            self._group.barrier()

    def _own_notice(self) -> Notice:
        who = (next(self._numbers), socket.gethostname(), os.getpid())
        return Notice(
            *who, HEARTBEAT.phase, HEARTBEAT.is_patient, HEARTBEAT.beats, *main_threads_place()
        )

    def _trade(self, notices: "Notices") -> None:
        """In a thread of its own, since a broken network may block it."""
        size = self._group.size if self._group else 1
        while not self._leaving.wait(max(_NOTICE_SECONDS, size / _RANKS_PER_NOTICE_SECOND)):
            with contextlib.suppress(Exception):  # If it lasts, the silence is the verdict.
                for rank, text in notices.trade(json.dumps(self._own_notice())).items():
                    self._heard.put((rank, Notice(*json.loads(text))))

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._ending.wait(_TICK_SECONDS / _LOOKS_FOR_SIGNALS_PER_TICK):
            self._note_signals()
            now = time.monotonic()
            if now - before < _TICK_SECONDS:
                continue
            self._clock += min(now - before, 4 * _TICK_SECONDS)
            before = now
            self._note_launcher()
            if verdict := self._judge():
                self._end(verdict)

    def _note_signals(self) -> None:
        for name in self._new_signals():
            self._got_sigterm |= name == "SIGTERM"
            if name != "SIGUSR1" and not HEARTBEAT.can_stop:
                message = f"Ended by {name}, before any step.\nNothing is lost: start it again."
                self._deadlines.setdefault(message, self._clock + _DEAF_SECONDS)
            elif name != "SIGUSR1":
                self._say_what_is_kept(name)

    def _say_what_is_kept(self, signal_name: str) -> None:
        """At once, since mpirun may kill this rank before its step ends."""
        if self._has_said_what_is_kept or self._leaving.is_set() or not HEARTBEAT.last_save:
            return
        self._has_said_what_is_kept = True
        self._lineage.say_last_words(
            f"\n{signal_name}: saving after this step. If the job is killed before that ends, "
            f"--resume goes on from {printable(HEARTBEAT.last_save)}."
        )

    def _note_launcher(self) -> None:
        if self._lineage.is_broken():
            HEARTBEAT.stop_cause = HEARTBEAT.stop_cause or "the end of the launcher"
            message = (
                "The launcher has gone, so this rank ends.\n--resume goes on from the last save."
            )
            self._deadlines.setdefault(message, self._clock + HEARTBEAT.can_stop * _ORPHAN_SECONDS)

    def _judge(self) -> Verdict | None:
        for message, deadline in self._deadlines.copy().items():
            if self._clock >= deadline:
                return Verdict(message, [])
        if self._group is None or self._leaving.is_set():
            return None
        rank, seconds = self._group.rank, HEARTBEAT.stall_seconds or float("inf")
        self._stalls.hear(rank, self._own_notice(), self._clock)
        while not self._heard.empty():
            self._stalls.hear(*self._heard.get(), self._clock)
        silence = min(seconds, _SILENCE_AFTER_SIGTERM_SECONDS) if self._got_sigterm else seconds
        silence += _LATER_REPORTER_SECONDS * (rank > 1)  # One message is enough.
        knows_all = rank == 0 and (self._messenger or self._group.size == 1)
        return self._stalls.silent(self._clock, silence) or (
            self._stalls.stuck(self._clock, seconds) if knows_all else None
        )

    def _end(self, verdict: Verdict) -> NoReturn:
        say(f"error: {verdict.message}", sys.stderr)
        here = socket.gethostname()
        self._lineage.kill_siblings(n.process for n in verdict.culprits if n.host == here)
        if verdict.is_silence and any(notice.host != here for notice in verdict.culprits):
            self._lineage.kill_mpi_daemon()
        if self._group and self._group.size > 1 and not self._leaving.is_set():
            signal.alarm(_ABORT_SECONDS)  # An abort may wait for the very host that is cut off.
            self._group.abort(1)
        os._exit(1)

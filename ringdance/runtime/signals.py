"""Turns signals into a request to stop. The ranks then agree on a step, and save a checkpoint."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from ringdance.runtime.heartbeat import HEARTBEAT

# A launcher passes on the Ctrl-C that the terminal has sent to the ranks already.
_ECHO_SECONDS = 2.0


def _known_signals() -> list[signal.Signals]:
    names = ["SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"]
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def _is_ignored_hangup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a run. Under nohup, SIGHUP is ignored and stays so."""
    return [each for each in _known_signals() if not _is_ignored_hangup(each)]


@contextlib.contextmanager
def keeping_signals() -> Iterator[None]:
    """Restore Python's signal handlers after a block that loads MPI, which may replace them.

    UCX takes SIGHUP as its switch for debugging, and a hang-up would then neither save nor stop.
    """
    # This also covers a UCX that comes later, with a plugin of NCCL's.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
    yield
    if threading.current_thread() is threading.main_thread():
        for number in _known_signals():
            handler = signal.getsignal(number)  # Python's own record, which no library changes.
            if handler is not None:
                signal.signal(number, handler)


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], list[str]]]:
    """Catch the stop signals within the block, and record the first in `HEARTBEAT.stop_cause`.

    A second Ctrl-C raises `KeyboardInterrupt`, and so does a first signal other than SIGUSR1 before
    training has begun.

    It yields a function that returns the names of the signals since its last call. That works even
    while the main thread is inside a library, where Python runs no handler.
    """
    if threading.current_thread() is not threading.main_thread():
        yield list  # Python lets only the main thread catch signals.
        return
    interrupt_times: list[float] = []

    def handle(number: int, _: object) -> None:
        name = signal.Signals(number).name
        is_repeated_interrupt = False
        if name == "SIGINT":
            interrupt_times.append(time.monotonic())
            is_repeated_interrupt = interrupt_times[-1] - interrupt_times[0] > _ECHO_SECONDS
        is_first = HEARTBEAT.stop_cause is None
        if is_first:
            HEARTBEAT.stop_cause = name
        # Before the loop there is nothing to save, and a download should end at once.
        is_before_training = is_first and not HEARTBEAT.can_stop and name != "SIGUSR1"
        if is_repeated_interrupt or is_before_training:
            raise KeyboardInterrupt

    def new_signals() -> list[str]:
        with contextlib.suppress(BlockingIOError):
            numbers = reader.recv(4096)  # Python writes one byte for each signal.
            return [signal.Signals(number).name for number in numbers if number in old_handlers]
        return []

    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        old_handlers = {number: signal.signal(number, handle) for number in stop_signals()}
        old_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield new_signals
        finally:
            signal.set_wakeup_fd(old_descriptor)
            for number, handler in old_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

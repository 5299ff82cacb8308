"""Signals ask the run to stop. The ranks then agree on a step, and save."""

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


def stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP is ignored and stays so."""
    return [
        s for s in _known_signals() if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN
    ]


@contextlib.contextmanager
def keeping_signals() -> Iterator[None]:
    """For a block that loads MPI, whose libraries may set signal handlers of their own.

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
    """Gives a function that names the new signals, even while the main thread is in a library."""
    if threading.current_thread() is not threading.main_thread():
        yield list
        return
    interrupts: list[float] = []

    def handle(number: int, _: object) -> None:
        name = signal.Signals(number).name
        interrupts.extend([time.monotonic()] if name == "SIGINT" else [])
        is_insisting = name == "SIGINT" and interrupts[-1] - interrupts[0] > _ECHO_SECONDS
        is_first, HEARTBEAT.stop_cause = HEARTBEAT.stop_cause is None, HEARTBEAT.stop_cause or name
        # Before the loop there is nothing to save, and a download should end at once.
        if is_insisting or (is_first and not HEARTBEAT.can_stop and name != "SIGUSR1"):
            raise KeyboardInterrupt

    def new_signals() -> list[str]:
        with contextlib.suppress(BlockingIOError):
            return [signal.Signals(n).name for n in reader.recv(4096) if n in before]
        return []

    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        before = {number: signal.signal(number, handle) for number in stop_signals()}
        descriptor_before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield new_signals
        finally:
            signal.set_wakeup_fd(descriptor_before)
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

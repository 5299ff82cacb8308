"""Keeping MPI's non-blocking transfers moving while the program computes.

Most MPIs move bytes only inside one of their calls, so a transfer that is merely started would
happen in the wait for it.
"""

import atexit
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

_POKE_SECONDS = 0.002
_POLL_SECONDS = 0.0001


class _Poker:
    """A thread that enters MPI now and then, as long as any transfer is open."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._open_transfers = 0
        self._changed, self._is_closing = threading.Condition(), False
        # A probe drives all transfers, and touches no request of another thread.
        self._probed = MPI.COMM_WORLD
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread = threading.Thread(target=self._run, name="mpi-progress", daemon=True)
            self._thread.start()
            atexit.register(self._close)  # mpi4py finalises MPI after these handlers.

    def count(self, change: int) -> None:
        with self._changed:
            self._open_transfers += change
            self._changed.notify()

    def _run(self) -> None:
        while not self._is_closing:
            with self._changed:
                self._changed.wait_for(lambda: self._open_transfers or self._is_closing)
                if self._open_transfers:  # Under the lock: after the last wait, MPI may end.
                    self._probed.Iprobe()
            time.sleep(_POKE_SECONDS)

    def _close(self) -> None:
        self._is_closing = True
        self.count(0)
        self._thread.join()


_poker = functools.cache(_Poker)


class Transfer:
    """Requests that advance in the background until `wait` is called."""

    def __init__(self, requests: Sequence[Any]) -> None:
        self._requests = list(requests)
        _poker().count(1)

    def has_ended(self) -> bool:
        return all(request.Test() for request in self._requests)

    def wait(self) -> None:
        # MPI's own wait spins, which takes the core from loader workers and other ranks.
        while not self.has_ended():
            time.sleep(_POLL_SECONDS)
        _poker().count(-1)

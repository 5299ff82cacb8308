"""Keeping MPI's non-blocking transfers moving while the program computes.

Most MPIs move bytes only inside one of their calls, so a transfer that is merely started would
happen in the wait for it.
"""

import atexit
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

_POKE_SECONDS = 0.002
_POLL_SECONDS = 0.0001
# MPI ends all transfers on a link together, so with more of them the first could not be used early.
_MOST_QUEUED_AT_ONCE = 2


class Transfer:
    """`post` makes MPI's requests, which then advance in the background.

    If it `is_queued`, that happens once earlier queued transfers have made room. `gpu` is the
    device of its buffers, if they are not on the host.
    """

    def __init__(
        self,
        post: Callable[[], list[Any]],
        is_queued: bool = False,
        gpu: torch.device | None = None,
    ) -> None:
        self._post, self.is_queued, self.gpu = post, is_queued, gpu
        self._requests = None if is_queued else post()
        self._has_ended = False
        _driver().add(self)

    def advance(self) -> bool:
        """Returns whether it has ended. Only the driver calls it."""
        if self._requests is None:
            self._requests = self._post()
        self._has_ended = all(request.Test() for request in self._requests)
        return self._has_ended

    def has_ended(self) -> bool:
        if not self._has_ended:
            _driver().advance()
        return self._has_ended

    def wait(self) -> None:
        # MPI's own wait spins, which takes the core from loader workers and other ranks.
        while not self.has_ended():
            time.sleep(_POLL_SECONDS)


class _Driver:
    """The open transfers, and a thread that enters MPI for them now and then."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._open: list[Transfer] = []
        self._gpu: torch.device | None = None
        self._changed, self._is_closing = threading.Condition(), False
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread = threading.Thread(target=self._run, name="mpi-progress", daemon=True)
            self._thread.start()
            atexit.register(self._close)  # mpi4py finalises MPI after these handlers.

    def add(self, transfer: Transfer) -> None:
        with self._changed:
            self._open.append(transfer)
            if transfer.gpu is not None:
                self._gpu = transfer.gpu
            self.advance()
            self._changed.notify()

    def advance(self) -> None:
        with self._changed:
            room = _MOST_QUEUED_AT_ONCE
            for transfer in list(self._open):
                if transfer.is_queued and not room:
                    continue
                if transfer.advance():
                    self._open.remove(transfer)
                else:
                    room -= transfer.is_queued

    def _run(self) -> None:
        own_gpu = None
        while not self._is_closing:
            with self._changed:
                self._changed.wait_for(lambda: self._open or self._is_closing)
                if self._gpu != own_gpu:
                    # A new thread is on GPU 0, and a CUDA-aware MPI works on the thread's GPU.
                    own_gpu = self._gpu
                    torch.cuda.set_device(own_gpu)
                self.advance()
            time.sleep(_POKE_SECONDS)

    def _close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()


_driver = functools.cache(_Driver)

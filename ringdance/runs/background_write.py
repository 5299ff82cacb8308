"""Writes a checkpoint while training continues."""

import threading
import time
from collections.abc import Callable


class BackgroundWrite:
    """Runs one write at a time in a background thread, and keeps its error for `finish`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self.seconds = 0.0
        """How long the last write took."""

    @property
    def is_running(self) -> bool:
        """Whether a write is under way."""
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        """Whether the last write had an error that `finish` has not raised yet."""
        return self._failure is not None

    def start(self, write: Callable[[], object]) -> None:
        """Finish the previous write, and then call `write` in a new thread."""

        def guarded() -> None:
            began = time.monotonic()
            try:
                write()
            except Exception as error:
                self._failure = error
            self.seconds = time.monotonic() - began

        self.finish()
        self._thread = threading.Thread(target=guarded, name="checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the current write, without raising its error."""
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        """Wait for the current write, and raise its error if it had one."""
        self.wait()
        failure = self._failure
        self._failure = None
        if failure:
            raise failure

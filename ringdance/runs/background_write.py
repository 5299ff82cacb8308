"""Writing a checkpoint while training goes on."""

import threading
from collections.abc import Callable


class BackgroundWrite:
    """One at a time. Its failure is raised by `finish`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, write: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                write()
            except Exception as error:
                self._failure = error

        self.finish()
        self._thread = threading.Thread(target=guarded, name="checkpoint")
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        self.wait()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

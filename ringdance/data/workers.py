"""Worker processes that are safe beside MPI, and that end with the process that started them.

A worker is a fresh interpreter: forking a rank can crash MPI, and would share its whole heap. It
imports only what its job needs, and ends when its pipe closes, so even SIGKILL leaves none behind.
multiprocessing's pools do neither, and torch's imports torch in each worker.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Generic, Self, TypeVar

from ringdance.data.host_limits import require_memory
from ringdance.utils import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")

# Terminals and schedulers signal a whole job. What follows is for the rank to decide.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_IGNORED = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_BOOT = f"""
import signal
for number in {_IGNORED}:
    signal.signal(number, signal.SIG_IGN)
from ringdance.data.workers import serve
serve()
"""
_SET_PARENT_DEATH_SIGNAL = 1
_LEAST_WORKER_BYTES = 16 * 2**20  # An idle one with numpy and Pillow has some 30 MB of its own.
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "RAYON")}


class Workers(Generic[Task, Result]):
    """`count` processes, each of which calls `make_job()` once and its result for every task.

    Results come in the order of the tasks. With a count of 0 the job runs here, when its result is
    asked for. `descriptors` stay open in the workers. They end with the thread that made them.
    """

    def __init__(
        self,
        make_job: Callable[[], Callable[[Task], Result]],
        count: int,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._job = None if count else make_job()
        self._pending: deque[Any] = deque()  # Processes that owe a result, or else tasks.
        self._submitted = 0
        self.processes: list[subprocess.Popen[bytes]] = []
        require_memory(count * _LEAST_WORKER_BYTES, f"{count:,} worker(s)", "Lower -j.")
        try:
            with _signals_held():
                for _ in range(count):
                    self.processes.append(_start_worker(descriptors))
        except OSError as error:
            self.close()
            raise RunError(
                f"Only {len(self.processes):,} of {count:,} worker(s) could be started: "
                f"{error.strerror}.\n"
                "Lower -j, or raise the limits on open files and processes (ulimit -n and -u)."
            ) from error
        for process in self.processes:
            _send(process, make_job)

    def submit(self, task: Task) -> None:
        """Give a task to the next worker in turn."""
        if self._job:
            self._pending.append(task)
            return
        process = self.processes[self._submitted % len(self.processes)]
        self._submitted += 1
        _send(process, task)
        self._pending.append(process)

    def result(self) -> Result:
        """Of the oldest task whose result has not been taken."""
        oldest = self._pending.popleft()
        if self._job:
            return self._job(oldest)
        try:
            result, error = pickle.load(oldest.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise _death(oldest) from None
        if error:
            raise error
        return result

    def discard_pending(self) -> None:
        """Wait for the tasks that are under way, and drop their results."""
        while self._pending and not self._job:
            self.result()
        self._pending.clear()

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Give each task's result in order, with a few tasks under way for each worker."""
        for task in tasks:
            self.submit(task)
            if len(self._pending) > 4 * len(self.processes):
                yield self.result()
        while self._pending:
            yield self.result()

    def close(self) -> None:
        """End the workers at once."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            with contextlib.suppress(OSError), process:  # Closes its pipes, and waits.
                pass
            process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start_worker(descriptors: Sequence[int]) -> "subprocess.Popen[bytes]":
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=descriptors,
        env=os.environ | _ONE_THREAD | {"PYTHONPATH": search_path},
    )


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Workers inherit this, and so are safe before their first line too."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def plain_job(function: Callable[[Task], Result]) -> Callable[[], Callable[[Task], Result]]:
    """The `make_job` of a function that needs no setting up."""
    return functools.partial(functools.partial, function)


def _send(process: "subprocess.Popen[bytes]", message: object) -> None:
    assert process.stdin
    try:
        pickle.dump(message, process.stdin)
        process.stdin.flush()
    except BrokenPipeError:
        raise _death(process) from None


def _death(process: "subprocess.Popen[bytes]") -> RunError:
    code = process.wait()
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return RunError(
        f"A worker (process {process.pid}) {how}. A lack of memory is the usual cause.\n"
        "Lower -j or --max-pixels, or give the job more memory. Saved work is kept."
    )


def serve() -> None:
    """A worker's life."""
    if sys.platform == "linux":  # A worker that is frozen would not notice its pipe closing.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a library prints must not get among the replies.
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # A thread of its own, so that the parent never blocks and its end is noticed amid a task.
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    make_job, job = inbox.get(), None
    while True:
        task = inbox.get()
        reply: tuple[Any, Exception | None]
        try:
            job = job or make_job()
            reply = job(task), None
        except (RunError, OSError, MemoryError, ModuleNotFoundError) as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(f"In a worker:\n{traceback.format_exc()}")
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(reply, replies)
            replies.flush()


def _listen(requests: BinaryIO, inbox: "queue.SimpleQueue[Any]") -> None:
    try:
        while True:
            inbox.put(pickle.load(requests))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)

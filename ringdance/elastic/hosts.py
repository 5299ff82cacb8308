"""The supervisor's side of one host: running the agent there, and keeping up with its guard."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from ringdance.elastic.guard import COPYING, MARK_VARIABLE, mark
from ringdance.elastic.messages import Message, await_message, send_message
from ringdance.runtime.launch_reports import Report

Agent = subprocess.Popen[bytes]

_ASKING_SECONDS, _RECONNECTING_SECONDS = 0.25, 1.0
_KILLING_SECONDS = 1.0  # For a guard whose lease has run out.


@dataclass
class Launch:
    """What all hosts of one launch share. The supervisor replaces `order`, and the guards obey."""

    id: str
    folder: Path
    ssh_flags: Sequence[str]
    host_timeout: float
    order: Message = field(
        default_factory=lambda: {"attempt": 0, "may_run": False, "must_save": False}
    )


class RankState(NamedTuple):
    """A rank's latest `report`, which is `age` seconds old."""

    host: "Host"
    report: Report
    is_alive: bool
    age: float


class Session(NamedTuple):
    """One guard's life on a host, since a time on the monotonic clock."""

    report_folder: str
    since: float


def last_words(output: IO[bytes]) -> str:
    """Return the last line that a process has written to the file `output`."""
    output.seek(0)
    return "".join(output.read().decode(errors="replace").strip().splitlines()[-1:]).rstrip(".")


class Host:
    """A thread keeps a guard running on the host, and connects again whenever that is lost.

    Attributes:
        session: The present one, or None while the host does not answer.
        problem: Why the last session has ended or failed to begin, or None if none has.
        is_wanted: False while it is not listed. It is then not connected to again.
    """

    def __init__(self, name: str, is_local: bool, launch: Launch) -> None:
        self.name, self.is_local, self._launch = name, is_local, launch
        self.session: Session | None = None
        self.problem: str | None = None
        self.is_wanted = True
        self._answer: Message = {"obeyed": None, "ranks": [], "attempt": None}
        self._lease_ends = 0.0
        self._guard: Agent | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def start_agent(self, task: str, *arguments: str, **streams: Any) -> Agent:
        """Start a task of `agent.py` on the host, with these standard `streams`."""
        launch = self._launch
        variables = [f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"]
        if task != "guard":
            variables.append(f"{MARK_VARIABLE}={mark(launch.id, COPYING)}")
        command = ["env", *variables, sys.executable, "-P", "-m", f"{__package__}.agent"]
        command += [task, str(launch.folder), *arguments]
        if not self.is_local:
            command = ["ssh", *launch.ssh_flags, self.name, shlex.join(command)]
        # In a session of its own, which Ctrl-C does not reach.
        return subprocess.Popen(command, start_new_session=True, **streams)

    @property
    def ranks(self) -> list[RankState]:
        """What the host has last said of its ranks in the present attempt."""
        answer = self._answer
        if answer["attempt"] != self._launch.order["attempt"]:
            return []
        return [
            RankState(self, Report(*rank["report"]), rank["is_alive"], rank["age"])
            for rank in answer["ranks"]
        ]

    @property
    def is_cleared(self) -> bool:
        """Whether no process is left there that the present order forbids."""
        if self.session:
            return self._answer["obeyed"] == self._launch.order
        return time.monotonic() > self._lease_ends + _KILLING_SECONDS

    def close(self) -> None:
        """Begin to hang up, upon which the guard ends all of the launch's processes."""
        self._closing.set()

    def join(self) -> None:
        """Wait for the end of `close`, but not for a host that does not answer."""
        if self.session:
            self._thread.join()
        elif self._guard and not self.is_local:
            self._guard.kill()

    def _keep_in_touch(self) -> None:
        while True:
            try:
                problem = self._serve_session()
            except OSError as error:
                problem = f"{error.filename} cannot be run: {error.strerror}"
            self.problem, self.session = problem, None
            while not (self._closing.wait(_RECONNECTING_SECONDS) or self.is_wanted):
                pass
            if self._closing.is_set():
                return

    def _serve_session(self) -> str:
        timeout, pipe = self._launch.host_timeout, subprocess.PIPE
        with tempfile.TemporaryFile() as errors:
            guard = self._guard = self.start_agent(
                "guard", self._launch.id, str(timeout), stdin=pipe, stdout=pipe, stderr=errors
            )
            try:
                with contextlib.suppress(BrokenPipeError):
                    self._talk(guard)
                    assert guard.stdin
                    guard.stdin.close()
                guard.wait(timeout)
            except (TimeoutError, subprocess.TimeoutExpired):
                return f"no answer for {timeout:g} s"
            finally:
                if not self.is_local:  # A local guard is left to end the ranks.
                    guard.kill()
                with contextlib.suppress(BrokenPipeError), guard:
                    pass  # It closes the pipes, and waits.
            return last_words(errors) or "the connection was closed"

    def _talk(self, guard: Agent) -> None:
        assert guard.stdin and guard.stdout
        while not self._closing.wait(_ASKING_SECONDS if self.session else 0):
            order = self._launch.order
            deadline = time.monotonic() + self._launch.host_timeout
            if self.session:
                self._lease_ends = deadline
            send_message(guard.stdin, order)
            answer = await_message(guard.stdout.fileno(), deadline)
            if answer is None:
                return
            self._answer = answer | {"attempt": order["attempt"]}
            self.session = self.session or Session(answer["folder"], time.monotonic())

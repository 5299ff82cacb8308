"""What ringdance adds to horovodrun: time to save after Ctrl-C, and plain output on a terminal.

The build copies this file into Horovod as `horovod.runner.ringdance_hooks`. So it imports nothing
of ringdance, and a change to it makes the installer build Horovod again.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import psutil

_RANK_VARIABLES = {"OMPI_COMM_WORLD_RANK", "HOROVOD_RANK"}
# One request can arrive twice, as when `timeout` signals its child and then the child's group.
_ECHO_SECONDS = 2.0


def prefer_own_mpi() -> None:
    """Find an MPI that the installer put into this environment, even if that is not activated."""
    scripts = os.path.dirname(sys.executable)
    if sys.prefix != sys.base_prefix and os.path.exists(os.path.join(scripts, "mpirun")):
        os.environ["PATH"] = os.pathsep.join([scripts, os.environ.get("PATH", os.defpath)])


def is_on_terminal(settings: Any) -> bool:
    """Whether a person reads the output. Logs keep their rank tags and get no progress bar."""
    keeps_logs = settings.output_filename or settings.prefix_output_with_timestamp
    return os.isatty(1) and os.isatty(2) and not keeps_logs and not settings.run_func_mode


def terminal_variables(settings: Any) -> dict[str, str]:
    """For the ranks, which see only pipes."""
    if not is_on_terminal(settings):
        return {}
    return {"HOROVODRUN_ON_TERMINAL": "1", "COLUMNS": str(shutil.get_terminal_size().columns)}


def output_flags(settings: Any, is_hydra: bool) -> str:
    """mpirun's flags for the ranks' output. Hydra is the launcher of MPICH and Intel MPI."""
    if not is_on_terminal(settings):
        return "-l" if is_hydra else "--tag-output"
    banner = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    version = re.search(r"\(Open MPI\) (\d+)", banner)
    # From version 5 on, Open MPI holds back an unfinished line, and a progress bar is one.
    return "--output :raw" if version and int(version[1]) >= 5 else ""


class StopRequests:
    """Passes a stop signal to this host's ranks, and leaves them the time that they need.

    ringdance's ranks tell each other, so those of one host are enough. A second request calls
    `end_job`. `ask_remote_ranks` serves a host that has no rank of its own.
    """

    def __init__(
        self, end_job: Callable[[], object], ask_remote_ranks: Callable[[], object] | None = None
    ) -> None:
        self._end_job, self._ask_remote_ranks = end_job, ask_remote_ranks or end_job
        self._began = time.monotonic()
        self._first_request: float | None = None

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if self._first_request is not None:
            if now - self._first_request > _ECHO_SECONDS and number != signal.SIGUSR1:
                self._end_job()
            return
        self._first_request = now
        ranks = _local_ranks()
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                rank.send_signal(number)
        if not ranks and now - self._began < _ECHO_SECONDS:
            self._end_job()  # No rank has started yet.
        elif not ranks:
            self._ask_remote_ranks()


def _local_ranks() -> list[psutil.Process]:
    """With any script that wraps them, but without children that left their process group."""
    ranked = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if _RANK_VARIABLES & process.environ().keys():
                ranked[process.pid] = process, process.ppid(), os.getpgid(process.pid)
    groups = {group for _, parent, group in ranked.values() if parent not in ranked}
    return [process for process, _, group in ranked.values() if group in groups]


def run_mpirun(command: str, environment: dict[str, str], is_hydra: bool) -> NoReturn:
    """Run the shell line `command`, and exit with its code."""
    shell = ["/bin/sh", "-c", f"exec {command}"]
    if is_hydra:  # It passes signals on by itself, with no deadline.
        os.execve(shell[0], shell, environment)
    # The terminal signals mpirun too, which would kill the ranks within two seconds. It inherits
    # this mask, so it hears nothing, and it clears the mask for the ranks.
    from_terminal = {signal.SIGINT, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, from_terminal)
    mpirun = subprocess.Popen(shell, env=environment)
    # Open MPI passes SIGUSR1 on to all hosts, with no deadline.
    StopRequests(mpirun.terminate, lambda: mpirun.send_signal(signal.SIGUSR1)).listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, from_terminal)
    code = mpirun.wait()
    sys.exit(code if code >= 0 else 128 - code)

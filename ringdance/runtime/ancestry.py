"""Finds the launcher among this process's ancestors, since a rank is not always told of its end."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from ringdance.utils import say

_OPEN_MPI_PROGRAMS = {"mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"}
_PROGRAMS = _OPEN_MPI_PROGRAMS | {"hydra_pmi_proxy", "horovodrun", "torchrun"}
_FORWARDING_SECONDS = 1  # Time for the daemon to forward this rank's error message.
_MODULES = {"torch.distributed.run", "torch.distributed.launch"}
# Horovod's own horovodrun turns into this shell, which passes no signal on to its mpirun.
_HOROVODRUNS_SHELL = "/bin/sh -c mpirun --allow-run-as-root --tag-output"


def _parent(process: int) -> int:
    """Return the parent's process ID, or 0 if the process has gone or is hidden from this user."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process).ppid()
    return 0


def _command(process: int) -> list[str]:
    """Return the words of a command line, including those within the one argument of `sh -c`."""
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(process).cmdline()).split()
    return []


def _program(word: str) -> str:
    return Path(word).name.partition(".")[0]  # As in mpirun.openmpi, or python3.11.


def is_launcher(command: Sequence[str]) -> bool:
    """Return whether a command line is that of mpirun, horovodrun, torchrun or an MPI daemon."""
    if " ".join(command).startswith(_HOROVODRUNS_SHELL):
        return True
    programs = [_program(word) for word in command[:2]]
    if not programs:
        return False
    if programs[0].startswith("python"):
        runs_script = not _PROGRAMS.isdisjoint(programs)
        runs_module = not _MODULES.isdisjoint(command[1:4])
        return runs_script or runs_module
    return programs[0] in _PROGRAMS


def _ancestors() -> list[tuple[int, list[str]]]:
    """Return the process ID and the command of each ancestor, beginning with the parent."""
    processes = []
    parent = _parent(os.getpid())
    while parent:
        processes.append(parent)
        parent = _parent(parent)
    return [(process, _command(process)) for process in processes]


# Read before the slow imports, during which a launcher could end unseen.
_ANCESTORS = _ancestors()


class Lineage:
    """Tracks the chain of processes from this one up to the launcher.

    The user's shell above the launcher is not part of it, and may end at any time.
    """

    def __init__(self, parent_is_launcher: bool = False) -> None:
        # Launchers start one another, as horovodrun starts mpirun. The outermost one counts.
        depth = 1 if parent_is_launcher else 0
        for generation, (_, command) in enumerate(_ANCESTORS, start=1):
            if is_launcher(command):
                depth = generation
        self._ancestors = _ANCESTORS[:depth]
        self._chain = [os.getpid(), *(process for process, _ in self._ancestors)]

    def is_broken(self) -> bool:
        """Return whether a process of the chain has ended, so that its child has a new parent."""
        return any(_parent(child) != parent for child, parent in itertools.pairwise(self._chain))

    def say_while_stopping(self, text: str) -> None:
        """Print a message that must reach the user even if the launcher is stopping the job.

        Open MPI 5 forwards no output by then, so the text is written to its own standard error.
        """
        for process, command in self._ancestors:
            if command and _program(command[0]) == "prterun":
                with contextlib.suppress(OSError), open(f"/proc/{process}/fd/2", "a") as stream:
                    say(text, stream)
                    return
        say(text, sys.stderr)

    def kill_mpi_daemon(self) -> None:
        """Kill the nearest Open MPI process above this one, which ends its ranks too.

        mpirun and its daemons would otherwise wait for ever for a host that is cut off.
        """
        for process, command in self._ancestors:
            is_open_mpi = bool(command) and _program(command[0]) in _OPEN_MPI_PROGRAMS
            # The process ID may have passed to another program since it was read.
            if is_open_mpi and _command(process) == command:
                time.sleep(_FORWARDING_SECONDS)
                with contextlib.suppress(OSError):
                    os.kill(process, signal.SIGKILL)
                return

    def kill_siblings(self, processes: Iterable[int]) -> None:
        """Kill those of `processes` that have the same parent as this rank.

        torchrun would otherwise wait half a minute for a rank that is frozen.
        """
        for process in processes:
            is_sibling = len(self._chain) > 1 and _parent(process) == self._chain[1]
            if is_sibling and process != os.getpid():
                with contextlib.suppress(OSError):
                    os.kill(process, signal.SIGKILL)

"""The launcher's processes above this one. Their death is not always passed on."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from ringdance.utils import say

_OF_OPEN_MPI = {"mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"}
_PROGRAMS = _OF_OPEN_MPI | {"hydra_pmi_proxy", "horovodrun", "torchrun"}
_FORWARDING_SECONDS = 1  # For the daemon to pass this rank's last words on.
_MODULES = {"torch.distributed.run", "torch.distributed.launch"}
# Horovod's own horovodrun turns into this shell, which passes no signal on to its mpirun.
_HOROVODRUNS_SHELL = "/bin/sh -c mpirun --allow-run-as-root --tag-output"


def _parent(process: int) -> int:
    """0 if the process has gone, or is hidden from this user."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(process).ppid()
    return 0


def _command(process: int) -> list[str]:
    """Its words, also those within the one argument of `sh -c`."""
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(process).cmdline()).split()
    return []


def _program(word: str) -> str:
    return Path(word).name.partition(".")[0]  # As in mpirun.openmpi, or python3.11.


def is_launcher(command: Sequence[str]) -> bool:
    if " ".join(command).startswith(_HOROVODRUNS_SHELL):
        return True
    words = list(map(_program, command[:2]))
    if words and words[0].startswith("python"):
        return bool(_PROGRAMS.intersection(words) or _MODULES.intersection(command[1:4]))
    return bool(_PROGRAMS.intersection(words[:1]))


def _ancestors() -> list[tuple[int, list[str]]]:
    line = [os.getpid()]
    while parent := _parent(line[-1]):
        line.append(parent)
    return [(process, _command(process)) for process in line[1:]]


# Read before the slow imports, during which a launcher could end unseen.
_ANCESTORS = _ancestors()


class Lineage:
    """From this process up to the launcher. The user's shell above that may end freely."""

    def __init__(self, parent_is_launcher: bool = False) -> None:
        heights = [at for at, (_, command) in enumerate(_ANCESTORS, 1) if is_launcher(command)]
        top = max(heights, default=int(parent_is_launcher))
        self._line = [os.getpid(), *(process for process, _ in _ANCESTORS[:top])]

    def is_broken(self) -> bool:
        return any(
            _parent(child) != p for child, p in zip(self._line, self._line[1:], strict=False)
        )

    def say_last_words(self, text: str) -> None:
        """Open MPI 5 passes no output on once it is stopping, so write to its own stream."""
        for process, command in _ANCESTORS[: len(self._line) - 1]:
            if command and _program(command[0]) == "prterun":
                with contextlib.suppress(OSError), open(f"/proc/{process}/fd/2", "a") as stream:
                    say(text, stream)
                    return
        say(text, sys.stderr)

    def kill_mpi_daemon(self) -> None:
        """mpirun and its daemons wait for ever for a host that is cut off. Their ranks end too."""
        for process, command in _ANCESTORS[: len(self._line) - 1]:
            if command and _program(command[0]) in _OF_OPEN_MPI and _command(process) == command:
                time.sleep(_FORWARDING_SECONDS)
                with contextlib.suppress(OSError):
                    os.kill(process, signal.SIGKILL)
                return

    def kill_siblings(self, processes: Iterable[int]) -> None:
        """Ranks of this launcher. torchrun would wait half a minute for one that is frozen."""
        for process in processes:
            is_sibling = len(self._line) > 1 and _parent(process) == self._line[1]
            if is_sibling and process != os.getpid():
                with contextlib.suppress(OSError):
                    os.kill(process, signal.SIGKILL)

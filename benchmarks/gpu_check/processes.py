"""Starting a launcher, and ending every process that came from it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.gpu_check.parts import HOROVODRUN, TORCHRUN
from benchmarks.measure import horovodrun

_MARK = "RINGDANCE_GPU_CHECK_LAUNCH"
_ENDING_SECONDS = 10


def launcher_words(launcher: str, ranks: int) -> list[str]:
    """Returns what goes before a script, or before `-m MODULE`."""
    if launcher == HOROVODRUN:
        return horovodrun(ranks)
    if launcher == TORCHRUN:
        # Not --standalone, which needs a host name that resolves.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = f"--master-addr 127.0.0.1 --master-port {port} --nproc-per-node {ranks}"
        return [sys.executable, "-m", "torch.distributed.run", *options.split()]
    return [sys.executable]


@contextlib.contextmanager
def launched(
    command: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `command` in `folder`. When the block ends, none of its processes is left."""
    mark = uuid.uuid4().hex
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**variables, _MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        _end_marked(f"{_MARK}={mark}".encode())


def _end_marked(mark: bytes) -> None:
    """Launchers put ranks into sessions of their own, so only the environment tells ours apart."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while time.monotonic() < deadline:
        marked = _marked(mark)
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.1)


def _marked(mark: bytes) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                found.append(int(folder.name))
    return found

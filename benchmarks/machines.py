"""Hosts that can be frozen and lost: each has its own processes, disk and remote shell."""

import contextlib
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import remote_shell
from benchmarks.hosts import Hosts, NoNamespaces, make_hosts


class Machines:
    """Each sees another folder at the path `disk`, and another for temporary files.

    `scripts` has their ssh, and belongs at the front of PATH.
    """

    def __init__(self, network: Hosts, disk: Path, home: Path) -> None:
        self.network, self.disk, self._home = network, disk, home
        self.scripts = home / "bin"
        self.scripts.mkdir()
        shell = shlex.join([sys.executable, "-I", "-S", remote_shell.__file__])
        (self.scripts / "ssh").write_text(f'#!/bin/sh\nexec {shell} "$@"\n')
        (self.scripts / "ssh").chmod(0o755)
        self._serving = f"exec {shell} serve"
        self._running: dict[int, subprocess.Popen[bytes]] = {}

    def disk_of(self, host: int) -> Path:
        """Where this process sees what the host has at `disk`."""
        return self._home / f"disk-{host}"

    def boot(self, host: int, with_new_disk: bool = False) -> None:
        if with_new_disk:
            shutil.rmtree(self.disk_of(host))
        self.disk_of(host).mkdir(exist_ok=True)
        name, temporary = self.network.name(host), tempfile.mkdtemp(dir=self._home)
        steps = [
            f"hostname {name}",
            shlex.join(["mount", "--bind", str(self.disk_of(host)), str(self.disk)]),
            shlex.join(["mount", "--bind", temporary, "/var/tmp"]),
            "mount -t tmpfs none /dev/shm",
            f"export TMPDIR=/var/tmp PATH={self.scripts}:$PATH",
            # The first process of a namespace must collect the orphans, which a shell does.
            f"({self._serving} {self.network.address(host)}); true",
        ]
        command = ["ip", "netns", "exec", name, "unshare", "--uts", "--pid", "--mount-proc"]
        command += ["--kill-child", "sh", "-ec", "\n".join(steps)]
        first = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert first.stdout
        with first.stdout:
            said = first.stdout.readline().decode()
        if said != "ready\n":
            first.wait()
            raise NoNamespaces(said.strip())
        self._running[host] = first
        self.network.set_link(host, is_up=True)

    def power_off(self, host: int) -> None:
        """The others hear nothing of it."""
        self.network.set_link(host, is_up=False)
        processes, first = self._everything(host), self._running.pop(host)
        first.kill()
        first.wait()
        psutil.wait_procs(processes[1:], timeout=10)

    def set_frozen(self, host: int, is_frozen: bool) -> None:
        for process in self._everything(host)[1:]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def processes(self, host: int) -> list[psutil.Process]:
        """Those that are not part of the machine itself."""
        return self._everything(host)[2:] if host in self._running else []

    def on(self, host: int) -> list[str]:
        """What to put before a command, to run it there."""
        entering = ["nsenter", "--target", str(self._everything(host)[0].pid), "--all"]
        variables = ["TMPDIR=/var/tmp", f"PATH={self.scripts}:{Path(sys.executable).parent}:$PATH"]
        starting = f'cd {shlex.quote(str(Path.cwd()))}; exec env {" ".join(variables)} "$@"'
        return [*entering, "sh", "-c", starting, "sh"]

    def close(self) -> None:
        for host in list(self._running):
            self.power_off(host)

    def _everything(self, host: int) -> list[psutil.Process]:
        """The first process and the server come first."""
        processes = psutil.Process(self._running[host].pid).children(recursive=True)
        return sorted(processes, key=lambda process: process.create_time())


@contextlib.contextmanager
def make_machines(count: int, disk: Path) -> Iterator[Machines]:
    """It needs root. `disk` is an empty folder."""
    with (
        make_hosts(count) as network,
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(Machines(network, disk.resolve(), Path(home))) as machines,
    ):
        for host in range(count):
            machines.boot(host)
        yield machines

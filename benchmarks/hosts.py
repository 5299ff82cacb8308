"""Several hosts on one machine: network namespaces on a switch. It needs root and iproute2."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "v0"
# What mpirun and horovodrun call in place of ssh: a host's address among options, and a command.
_REMOTE_SHELL = """#!/bin/sh
host=
while :; do
  case $1 in
    -o | -p | -i) shift ;;
    -*) ;;
    *) [ -z "$host" ] || break; host={prefix}-${{1##*.}} ;;
  esac
  shift
done
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; {hide}; $*"
"""


class NoNamespaces(Exception):
    """This machine, or this user, cannot make them."""


@dataclass(frozen=True)
class Hosts:
    """They reach each other and nothing else. `remote_shell` is named ssh."""

    prefix: str
    count: int
    remote_shell: Path
    hide: str

    def name(self, host: int) -> str:
        return f"{self.prefix}-{host + 1}"

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def slots(self, ranks_per_host: int = 1) -> str:
        return ",".join(f"{self.address(host)}:{ranks_per_host}" for host in range(self.count))

    def on(self, host: int) -> list[str]:
        """What to put before a command, to run it there."""
        named = f'hostname {self.name(host)}; {self.hide if host else "true"}; exec "$@"'
        return ["ip", "netns", "exec", self.name(host), "unshare", "--uts", "sh", "-c", named, "sh"]

    def mpirun(self, ranks_per_host: int = 1) -> list[str]:
        return [
            *self.on(0),
            *("mpirun", "--allow-run-as-root", "--bind-to", "none"),
            *("-np", str(self.count * ranks_per_host), "-H", self.slots(ranks_per_host)),
            *("--mca", "plm_rsh_agent", str(self.remote_shell)),
        ]

    def limit_rate(self, megabits: float) -> None:
        """Of what each host sends, per second."""
        queue = f"root tbf rate {megabits}mbit burst 256kb latency 50ms"
        for host in range(self.count):
            _run(f"tc -n {self.name(host)} qdisc replace dev {INTERFACE} {queue}")

    def set_link(self, host: int, is_up: bool) -> None:
        """At the switch, as when a cable is pulled."""
        _run(f"ip -n {self.prefix}-switch link set p{host} {'up' if is_up else 'down'}")


def _run(command: str) -> None:
    words = command.split()
    if not shutil.which(words[0]):
        raise NoNamespaces(f"{words[0]} is missing; it comes with iproute2")
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise NoNamespaces(f"`{command}` failed: {done.stderr.strip()}")


@contextlib.contextmanager
def make_hosts(count: int, local_disk: Path | None = None) -> Iterator[Hosts]:
    """Only the first host sees what is in the folder `local_disk`. The others get an empty one."""
    hide = f"mount -t tmpfs none '{local_disk}'" if local_disk else "true"
    prefix = f"rd{os.getpid()}"
    switch = f"{prefix}-switch"
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        hosts = Hosts(prefix, count, folder / "ssh", hide)
        hosts.remote_shell.write_text(_REMOTE_SHELL.format(prefix=prefix, hide=hide))
        hosts.remote_shell.chmod(0o755)
        for name in (switch, *map(hosts.name, range(count))):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add br0 up type bridge")
        for host in range(count):
            name = hosts.name(host)
            _run(f"ip -n {switch} link add p{host} type veth peer name {INTERFACE} netns {name}")
            _run(f"ip -n {switch} link set p{host} master br0 up")
            _run(f"ip -n {name} address add {hosts.address(host)}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        yield hosts

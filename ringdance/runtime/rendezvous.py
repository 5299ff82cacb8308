"""Finds where the ranks of main.py meet, and which of them this process is, without torch."""

import contextlib
import os
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from ringdance.config.foreign_flags import Launch
from ringdance.config.launcher import launcher_rank, launcher_size
from ringdance.utils import UserError, printable

_FROM_VARIABLES = "env://"
_NOT_GIVEN = -1


@dataclass(frozen=True)
class Rendezvous:
    """Holds what torch.distributed needs to connect this process to the other ranks."""

    url: str
    rank: int
    size: int
    local_rank: int | None = None

    @property
    def host(self) -> str | None:
        """The host at which the ranks meet, or None if they meet through a file."""
        if self.url == _FROM_VARIABLES:
            return os.environ["MASTER_ADDR"]
        return urlsplit(self.url).hostname


def find_rendezvous(launch: Launch, per_node: int = 1, place: int = 0) -> Rendezvous | None:
    """Work out the rendezvous from the flags and the launcher's variables.

    The node starts `per_node` processes, and this one is number `place` of them. The result is None
    if this process is to train alone.
    """
    url = launch.dist_url or _FROM_VARIABLES
    # torchrun's own count overrules the flags.
    is_typed = launch.world_size != _NOT_GIVEN and "TORCHELASTIC_RUN_ID" not in os.environ
    node, nodes = _node_and_count(launch, is_typed)
    if nodes * per_node == 1:
        return None
    has_variables = "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    if url == _FROM_VARIABLES and not has_variables:
        if not is_typed and per_node == 1:
            return None  # Another kind of launcher started them, which the caller reports.
        raise UserError(
            "The ranks have no place to meet.\nGive --dist-url tcp://HOST:PORT with a free port "
            "on the first node, or set MASTER_ADDR and MASTER_PORT."
        )
    if not _is_valid_url(url):
        raise UserError(
            f"--dist-url cannot be {printable(url)}.\n"
            f"Use tcp://HOST:PORT, file:///PATH or {_FROM_VARIABLES}."
        )
    rank = node * per_node + place
    return Rendezvous(url, rank, nodes * per_node, _local_rank(launch, per_node, place))


def _node_and_count(launch: Launch, is_typed: bool) -> tuple[int, int]:
    """Return this node's number and the number of nodes, from the flags or else the launcher."""
    node, nodes = launcher_rank(), launcher_size()
    has_launcher = nodes != 1
    if is_typed:
        nodes = launch.world_size
        if launch.rank != _NOT_GIVEN:
            node = launch.rank
        elif nodes > 1 and not has_launcher:
            raise UserError(f"--world-size {nodes} needs each node's number.\nAdd --rank 0, 1, ...")
    # This also catches a --rank that comes with neither --world-size nor a launcher.
    rank_flag_fits = has_launcher or launch.rank < nodes
    if not (0 <= node < nodes and rank_flag_fits):
        raise UserError(
            f"--rank {launch.rank} does not fit --world-size {nodes}.\n"
            "Give the number of nodes, and a rank from 0 to one below it."
        )
    return node, nodes


def _local_rank(launch: Launch, per_node: int, place: int) -> int | None:
    """Return this process's number on its node, or None if nothing gives it."""
    if per_node > 1:
        return place
    if launch.local_rank != _NOT_GIVEN:
        return launch.local_rank
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return None


def _is_valid_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        # Reading the port is what raises for a bad one.
        has_host_and_port = bool(parts.hostname and parts.port)
    except ValueError:
        return False
    if parts.scheme == "tcp":
        return has_host_and_port
    if parts.scheme == "file":
        return bool(parts.path)
    return parts.scheme == "env" and not parts.netloc


def gloo_interface(first_host: str) -> str | None:
    """Return the network interface that leads to `first_host`, or None if Gloo's choice will do.

    Gloo takes the address of the host's own name, which is often a loopback address.
    """
    with contextlib.suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first_host, 9))  # For UDP, this sends nothing and only looks up the route.
        own_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own_address for each in addresses):
                return name
    return None

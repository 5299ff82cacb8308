"""Where the ranks of main.py meet, and which of them this process is. It imports no torch."""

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


@dataclass(frozen=True)
class Rendezvous:
    url: str
    rank: int
    size: int
    local_rank: int | None = None

    @property
    def host(self) -> str | None:
        is_named = self.url != _FROM_VARIABLES
        return urlsplit(self.url).hostname if is_named else os.environ["MASTER_ADDR"]


def find_rendezvous(launch: Launch, per_node: int = 1, place: int = 0) -> Rendezvous | None:
    """None for a process that is to train alone. It is number `place` of its node's `per_node`."""
    url = launch.dist_url or _FROM_VARIABLES
    is_typed = launch.world_size != -1 and "TORCHELASTIC_RUN_ID" not in os.environ
    nodes = launch.world_size if is_typed else launcher_size()
    node = launch.rank if is_typed and launch.rank != -1 else launcher_rank()
    if is_typed and nodes > 1 and launch.rank == -1 and launcher_size() == 1:
        raise UserError(f"--world-size {nodes} needs each node's number.\nAdd --rank 0, 1, ...")
    if not 0 <= max(node, launch.rank * (launcher_size() == 1)) < nodes or node < 0:
        raise UserError(
            f"--rank {launch.rank} does not fit --world-size {nodes}.\n"
            "Give the number of nodes, and a rank from 0 to one below it."
        )
    if nodes * per_node == 1:
        return None
    if url == _FROM_VARIABLES and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        if not is_typed and per_node == 1:
            return None  # Some other launcher's copies, which the caller refuses.
        raise UserError(
            "The ranks have no place to meet.\nGive --dist-url tcp://HOST:PORT with a free port "
            "on the first node, or set MASTER_ADDR and MASTER_PORT."
        )
    if not _is_sound(url):
        raise UserError(
            f"--dist-url cannot be {printable(url)}.\n"
            f"Use tcp://HOST:PORT, file:///PATH or {_FROM_VARIABLES}."
        )
    local_rank = launch.local_rank if launch.local_rank != -1 else os.environ.get("LOCAL_RANK")
    local_rank = place if per_node > 1 else local_rank
    known_place = None if local_rank is None else int(local_rank)
    return Rendezvous(url, node * per_node + place, nodes * per_node, known_place)


def _is_sound(url: str) -> bool:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        needs = {"tcp": parts.hostname and parts.port, "file": parts.path, "env": not parts.netloc}
        return bool(needs.get(parts.scheme))
    return False


def gloo_interface(first_host: str) -> str | None:
    """The interface towards `first_host`, where Gloo's own choice could not work.

    Gloo takes the address of the host's name, which is often on the loopback.
    """
    with contextlib.suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first_host, 9))  # It only looks up the route.
        own_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own_address for each in addresses):
                return name
    return None

"""All hosts of a launch, and which of them the next attempt takes."""

import threading
import time
from collections.abc import Callable

from ringdance.elastic.host_lists import Slots
from ringdance.elastic.hosts import Host, Launch
from ringdance.utils import UserError, first_line, warn

Team = dict[Host, int]
"""The hosts of one attempt, each with its number of ranks. Rank 0 is on the first."""

_DISCOVERY_SECONDS = _RETURNING_SECONDS = 5


class Cluster:
    """Keeps in touch with the hosts that `find_hosts` lists. Leaving its `with` block hangs up.

    If `may_change`, it asks for the list again and again. `cooldown` has the least and the most
    seconds for which a failing host is left out.

    Attributes:
        home: The launching host, whether it has ranks or not.
    """

    def __init__(
        self,
        launch: Launch,
        find_hosts: Callable[[], Slots],
        may_change: bool,
        cooldown: tuple[float, float],
    ) -> None:
        self._launch, self._find_hosts, self._cooldown = launch, find_hosts, cooldown
        self._hosts: dict[str, Host] = {}
        self._aside_until: dict[Host, float] = {}
        self._times_set_aside: dict[Host, int] = {}
        self._excluded: set[Host] = set()
        self._closing = threading.Event()
        self.listed: Team = {}
        self._take(find_hosts())
        self.home = Host("this host", True, launch)
        if may_change:
            threading.Thread(target=self._keep_discovering, daemon=True).start()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        for host in self.everyone:
            host.close()
        for host in self.everyone:
            host.join()

    @property
    def everyone(self) -> list[Host]:
        """`home`, and each host that has been listed. One that no longer is may have a copy."""
        return [self.home, *self._hosts.values()]

    @property
    def silent(self) -> list[Host]:
        """The listed hosts that do not answer."""
        return [host for host in self.listed if not host.session]

    def usable(self, steady_seconds: float = 0, with_set_aside: bool = False) -> Team:
        """Return the slots of the listed hosts that have answered for `steady_seconds`."""
        now, team = time.monotonic(), {}
        for host, slots in self.listed.items():
            session = host.session
            is_aside = now < self._aside_until.get(host, 0) and not with_set_aside
            is_left_out = is_aside or host in self._excluded
            if session and now - session.since >= steady_seconds and not is_left_out:
                team[host] = slots
        return team

    def are_returning(self) -> bool:
        """Whether a lost host has just come back, so that the silent ones may be about to."""
        now = time.monotonic()
        sessions = (host.session for host in self.listed if host.problem)
        is_new = any(now - session.since < _RETURNING_SECONDS for session in sessions if session)
        return is_new and bool(self.silent)

    def set_aside(self, host: Host) -> float:
        """Leave a host out while others suffice. Returns the seconds, which double each time."""
        least, most = self._cooldown
        times = self._times_set_aside[host] = self._times_set_aside.get(host, 0) + 1
        seconds = min(most, least * 2.0 ** min(times - 1, 64))
        self._aside_until[host] = time.monotonic() + seconds
        return seconds

    def exclude(self, host: Host, reason: str) -> None:
        """Leave a host out for good, with one warning."""
        if host not in self._excluded:
            self._excluded.add(host)
            host.problem = reason
            warn(f"{host.name} is left out: {reason}.")

    def _take(self, slots: Slots) -> None:
        from horovod.runner.util.network import filter_local_addresses

        new = [name for name in slots if name not in self._hosts]
        remote = filter_local_addresses(new) if new else []
        added = {name: Host(name, name not in remote, self._launch) for name in new}
        self._hosts = self._hosts | added  # Never in place: the main thread reads both.
        self.listed = {self._hosts[name]: count for name, count in slots.items()}
        for host in self._hosts.values():
            host.is_wanted = host in self.listed

    def _keep_discovering(self) -> None:
        has_warned = False
        while not self._closing.wait(_DISCOVERY_SECONDS):
            try:
                self._take(self._find_hosts())
            except UserError as error:
                if not has_warned:
                    warn(f"{first_line(error)}. The hosts stay as they were.")
                has_warned = True
            else:
                has_warned = False


def fill(hosts: Team, most_ranks: int) -> Team:
    """Give `most_ranks` at most to the `hosts`, in their order."""
    team: Team = {}
    for host, slots in hosts.items():
        ranks = min(slots, most_ranks - sum(team.values()))
        if ranks:
            team[host] = ranks
    return team

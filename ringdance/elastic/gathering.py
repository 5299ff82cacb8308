"""Before each attempt: finding enough hosts, and putting the newest copy on the first of them."""

import secrets
from typing import NamedTuple

from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster, Team, fill
from ringdance.elastic.hosts import Host
from ringdance.elastic.mirror import Mirror, Survey
from ringdance.utils import UserError, some_of, warn


class RankCounts(NamedTuple):
    """The values of -np, --min-np and --max-np."""

    planned: int
    least: int
    most: int


class NotYet(Exception):
    """The job cannot start now. The message says why."""


class Gathering:
    """Chooses the team of each attempt.

    Attributes:
        run_id: That of the run which the hosts hold, or the one for a new run.
    """

    def __init__(self, cluster: Cluster, mirror: Mirror, counts: RankCounts, folder: str) -> None:
        self._cluster, self._mirror, self._counts, self._folder = cluster, mirror, counts, folder
        self.run_id = secrets.token_hex(8)
        self._knows_run = self._has_started = False

    def gather(self) -> tuple[Team, Position | None]:
        """Return a team, and the checkpoint that its first host now has. Raises `NotYet`."""
        self._choose(self._cluster.everyone)  # Before the hosts read their whole checkpoints.
        if self._cluster.are_returning():
            raise NotYet("hosts are returning")
        surveys, unreadable = self._mirror.survey()
        self._check_locks(surveys)
        copies = self._copies_of_this_run(surveys)
        # Of equal copies, the first is the launching host's.
        holder = max(copies, key=lambda host: copies[host].progress, default=None)
        newest = copies[holder] if holder else None
        hosts = self._choose(list(surveys))
        secured = self._mirror.secured
        if secured and (newest is None or secured.is_after(newest)):
            raise NotYet(f"no host that answers has the checkpoint of step {secured.step}")
        if not self._has_started and self._cluster.home not in copies:
            self._check_silent_hosts(sum(hosts.values()))
        # Open MPI gives rank 0 to its own host, if that takes part.
        order = sorted(hosts, key=lambda host: (not host.is_local, copies.get(host) != newest))
        team = fill({host: hosts[host] for host in order}, self._counts.most)
        # The launching host's copy has the list of restarts, which a first attempt continues.
        targets = [order[0]] if self._has_started else [self._cluster.home, order[0]]
        for target in targets:
            if holder and copies.get(target) != newest:
                problem = self._mirror.copy(holder, target)
                if problem:
                    self._cluster.set_aside(target)
                    raise NotYet(f"the run cannot be copied to {target.name}: {problem}")
        for host in unreadable:
            # Otherwise the job would stop again at once, to take it in.
            self._cluster.set_aside(host)
            warn(f"{host.name} is left out for now: {host.problem}.")
        if not self._has_started:
            self._warn_of_silent_hosts()
        self._has_started = True
        return team, newest

    def _choose(self, readable: list[Host]) -> Team:
        for with_set_aside in (False, True):
            usable = self._cluster.usable(with_set_aside=with_set_aside)
            hosts = {host: slots for host, slots in usable.items() if host in readable}
            if sum(hosts.values()) >= self._counts.least:
                return hosts
        absent = [f"{h.name}: {h.problem}" for h in self._cluster.listed if h not in hosts]
        why = f" ({some_of(absent, 3)})" if absent else ""
        raise NotYet(f"{sum(hosts.values())} of {self._counts.least} needed slots answer{why}")

    def _check_locks(self, surveys: dict[Host, Survey]) -> None:
        busy = [host.name for host, survey in surveys.items() if survey.is_busy]
        if busy and not self._has_started:
            raise UserError(
                f"Another job is running in {self._folder} on {busy[0]}.\n"
                "Wait for it to end, or choose another --out."
            )
        if busy:  # A shared disk keeps the lock of a lost host for a while.
            raise NotYet(f"{self._folder} is still locked on {busy[0]}")

    def _copies_of_this_run(self, surveys: dict[Host, Survey]) -> dict[Host, Position]:
        copies = {host: survey.copy for host, survey in surveys.items() if survey.copy}
        holders = {copy.run_id: host.name for host, copy in copies.items() if copy.run_id}
        if not self._knows_run and len(holders) > 1 and self.run_id not in holders:
            raise UserError(
                f"{self._folder} holds different runs on {some_of(list(holders.values()))}.\n"
                "Delete or move the folders that are not wanted, or choose another --out."
            )
        if not self._knows_run and holders:
            self._knows_run = True
            self.run_id = self.run_id if self.run_id in holders else next(iter(holders))
        for host, copy in list(copies.items()):
            if copy.run_id not in ("", self.run_id):
                self._cluster.exclude(host, f"its {self._folder} holds another run")
                del copies[host]
        return copies

    def _check_silent_hosts(self, slots: int) -> None:
        """Of two silent hosts, one may have had an earlier launch's rank 0, and one its copy."""
        silent = [host.name for host in self._cluster.silent]
        if len(silent) > 1 and slots < self._counts.planned:
            raise NotYet(f"{some_of(silent)} do not answer, and may have the newest checkpoint")

    def _warn_of_silent_hosts(self) -> None:
        """Even one may have the only newest copy, if the earlier launching host is lost too."""
        silent = [host.name for host in self._cluster.silent]
        if silent:
            warn(
                f"no checkpoint could be looked for on {some_of(silent)}. If this launch replaces "
                "one whose host was lost, the newest may be there. In that case press Ctrl-C, and "
                "start again once all hosts answer."
            )

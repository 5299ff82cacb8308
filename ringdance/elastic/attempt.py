"""One start of the ranks by horovodrun: watching it, and telling why it has ended."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ringdance.elastic.cluster import Team
from ringdance.elastic.guard import MARK_VARIABLE, mark
from ringdance.elastic.hosts import Host, Launch, RankState
from ringdance.runtime.known_errors import ANOTHER_RANK_ENDED
from ringdance.runtime.launch_reports import BRIEFING_VARIABLE, Briefing, Outcome, Report

_SAVED = ("done", "out_of_time", "interrupted")
# After a failure, mpirun gets this long to pass on the ranks' messages and to clean up.
_ENDING_SECONDS = 3
_ENDING_SECONDS_AFTER_LOSS = 0.5  # A rank that is gone has no more to say.
_CLOSING_SECONDS = 150  # For the ranks to exit after a run is saved.
# The watchdog speaks first, since it knows more. It cannot if all ranks are frozen.
_AFTER_WATCHDOG_SECONDS = 5
_LEAST_SILENCE_AT_START_SECONDS = 30
_ERRORS_OF_BYSTANDERS = (
    ANOTHER_RANK_ENDED,
    "HorovodInternalError",
    "Exception: MPI_ERR",
    "Ended by SIG",
)


class Ending(NamedTuple):
    """Why an attempt has ended, and the host that seems to be at fault."""

    outcome: Outcome | Literal["lost"]
    cause: str
    suspect: Host | None = None


class Timeouts(NamedTuple):
    """The seconds in which each rank must send its first report, and each further one."""

    start: float
    stall: float


class Attempt:
    """Starts `command`, which is a horovodrun on the `team`, with the guards' consent."""

    def __init__(
        self,
        launch: Launch,
        team: Team,
        command: Sequence[str],
        briefing: Briefing,
        timeouts: Timeouts,
    ) -> None:
        self.team, self.first_host = team, next(iter(team))
        self.rank_count = sum(team.values())
        self._launch, self._timeouts = launch, timeouts
        self.sessions = {host: host.session for host in team}
        folders = [session.report_folder for session in self.sessions.values() if session]
        variables = {
            MARK_VARIABLE: mark(launch.id, briefing.attempt),
            BRIEFING_VARIABLE: json.dumps(briefing._replace(report_folders=folders)),
        }
        self._process = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.DEVNULL, start_new_session=True
        )
        self._began, self._deadline = time.monotonic(), float("inf")
        self._ranks: dict[int, RankState] = {}
        self._trouble: Ending | None = None

    @property
    def first_rank(self) -> Report:
        """Rank 0's latest report, which is blank until it has sent one."""
        return self._ranks[0].report if 0 in self._ranks else Report(0, 0)

    def has_first_host(self) -> bool:
        """Whether rank 0's host has answered without a break, and so still has what it saved."""
        return not self._is_lost(self.first_host)

    def is_over(self) -> bool:
        """Read the ranks' reports, and return whether there is nothing more to wait for."""
        has_exited = self._process.poll() is not None
        self._read_reports()
        now = time.monotonic()
        if self._trouble is None:
            self._trouble = self._find_trouble()
            if self._trouble:
                is_loss = self._trouble.outcome == "lost"
                self._deadline = now + (_ENDING_SECONDS_AFTER_LOSS if is_loss else _ENDING_SECONDS)
        if self.first_rank.outcome in _SAVED:
            self._deadline = min(self._deadline, now + _CLOSING_SECONDS)
        return has_exited or now > self._deadline or self._lost_host() is not None

    def kill(self) -> None:
        """End horovodrun and mpirun, and order the guards to end the ranks."""
        self._launch.order = self._launch.order | {"may_run": False}
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def ending(self) -> Ending:
        """Say why it has ended. Call it once the guards have obeyed `kill`."""
        trouble_before_end = None if self.first_rank.outcome else self._trouble
        self._read_reports()
        for rank in self._ranks.values():
            if rank.report.outcome in ("mistake", "diverged"):
                return Ending(rank.report.outcome, rank.report.cause)
        first = self.first_rank
        if first.outcome == "interrupted" and trouble_before_end:
            # When mpirun is killed, Linux wakes a stopped rank with SIGHUP, upon which it saves.
            return trouble_before_end
        if first.outcome and first.outcome in _SAVED:
            return Ending(first.outcome, first.cause)
        trouble = self._trouble or self._find_trouble()
        return trouble or Ending("lost", f"horovodrun ended with code {self._process.returncode}")

    def _read_reports(self) -> None:
        self._ranks |= {rank.report.rank: rank for host in self.team for rank in host.ranks}

    def _lost_host(self) -> Host | None:
        return next(filter(self._is_lost, self.team), None)

    def _is_lost(self, host: Host) -> bool:
        at_start = self.sessions[host]
        return not at_start or host.session is not at_start

    def _find_trouble(self) -> Ending | None:
        lost = self._lost_host()
        if lost:
            return Ending("lost", f"{lost.name} was lost ({lost.problem})", lost)
        if 0 in self._ranks and self._ranks[0].host is not self.first_host:
            where = f"on {self._ranks[0].host.name}, and the run is on {self.first_host.name}"
            return Ending("mistake", f"MPI has put rank 0 {where}. Check --mpi-args")
        # The rank that fell silent first is the likeliest to have taken the others with it.
        ranks = sorted(self._ranks.values(), key=lambda rank: -rank.age)
        failed = [r for r in ranks if r.report.outcome and r.report.outcome not in _SAVED]
        for rank in failed:
            if not rank.report.cause.startswith(_ERRORS_OF_BYSTANDERS):
                return self._reported(rank)
        for rank in (rank for rank in ranks if rank.report.outcome is None):
            name = f"rank {rank.report.rank} on {rank.host.name}"
            if not rank.is_alive:
                return Ending("lost", f"{name} was killed or crashed", rank.host)
            if self._is_frozen(rank):
                return Ending("stall", f"{name} was frozen", rank.host)
        if failed:
            return self._reported(failed[0])._replace(outcome="lost")
        return self._late_start()

    def _reported(self, rank: RankState) -> Ending:
        report = rank.report
        assert report.outcome
        culprits = [self._ranks[number] for number in report.culprits if number in self._ranks]
        cause = report.cause.removesuffix(". The job is ended")
        if report.outcome == "stall":
            return Ending("stall", cause, culprits[0].host if culprits else None)
        return Ending(report.outcome, f"rank {report.rank} on {rank.host.name}: {cause}", rank.host)

    def _is_frozen(self, rank: RankState) -> bool:
        seconds = self._timeouts.stall
        if not rank.report.step:  # A library that is loading keeps the watchdog from running.
            seconds = max(seconds, _LEAST_SILENCE_AT_START_SECONDS)
        return self._timeouts.stall > 0 and rank.age > seconds + _AFTER_WATCHDOG_SECONDS

    def _late_start(self) -> Ending | None:
        seconds = self._timeouts.start
        if len(self._ranks) == self.rank_count or time.monotonic() - self._began < seconds:
            return None
        late = [host for host, count in self.team.items() if len(host.ranks) < count]
        suspect = late[0] if len(late) == 1 else None
        return Ending("stall", f"the ranks did not start within {seconds:g} s", suspect)

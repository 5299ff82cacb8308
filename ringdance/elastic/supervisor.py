"""The loop of `ringdance launch`: gather hosts, run an attempt, and decide what comes next."""

import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from ringdance.elastic.attempt import Attempt, Ending, Timeouts
from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster, Team
from ringdance.elastic.gathering import Gathering, NotYet, RankCounts
from ringdance.elastic.hosts import Launch
from ringdance.elastic.job import Job
from ringdance.elastic.mirror import Mirror
from ringdance.elastic.restart_log import RestartLog
from ringdance.elastic.retrying import Retrying
from ringdance.runtime.launch_reports import Briefing
from ringdance.runtime.signals import stop_signals
from ringdance.utils import RunError, printable, say, some_of, warn

INTERRUPTED_EXIT_CODE = 75
_TICK_SECONDS, _GATHERING_SECONDS = 0.05, 1.0
_ECHO_SECONDS = 2.0  # One request can arrive twice, as from `timeout`.


class Patience(NamedTuple):
    """The values of --max-restarts, --elastic-timeout and --start-timeout."""

    restarts: int
    hosts_seconds: float
    start_seconds: float


class _Stopped(Exception):
    """The user or the time limit has ended the launch while no job had anything to save."""


def _tell(text: str) -> None:
    say(f"launch: {printable(text)}", sys.stderr)


class Supervisor:
    """Runs `job` on the `cluster` until it ends, or cannot go on."""

    def __init__(
        self, job: Job, launch: Launch, cluster: Cluster, counts: RankCounts, patience: Patience
    ) -> None:
        self._job, self._launch, self._cluster = job, launch, cluster
        self._counts, self._patience = counts, patience
        self._mirror = Mirror(cluster, self._wait_until, patience.hosts_seconds)
        self._gathering = Gathering(cluster, self._mirror, counts, str(job.folder))
        self._retrying = Retrying(cluster, patience.restarts, job.again)
        self._log = RestartLog(job.folder)
        self._signal_times: list[float] = []
        self._told_problems: set[tuple[str, str]] = set()

    def run(self) -> int:
        """Return the exit code, or raise the `RunError` that has ended the launch."""
        handlers = {number: signal.signal(number, self._note_signal) for number in stop_signals()}
        try:
            return self._run_attempts()
        except _Stopped:
            _tell(f"stopped. To go on from the last checkpoint, run {self._job.again}.")
            return INTERRUPTED_EXIT_CODE
        finally:
            self._mirror.close()
            self._log.save()
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _run_attempts(self) -> int:
        attempt: Attempt | None = None
        while True:
            team, position = self._gather(attempt)
            attempt = self._start(team, position)
            change = self._watch(attempt)
            ending = attempt.ending()
            self._retrying.note(attempt)
            if ending.outcome == "interrupted" and change:
                ending = ending._replace(cause=change)
            self._log.end(ending.cause)
            if ending.outcome in ("done", "out_of_time") or self._signal_times:
                problem = self._fetch_results(attempt)
                if ending.outcome != "done":
                    raise _Stopped
                if problem is None:
                    return self._finish()
                ending = Ending("lost", f"the results could not be fetched: {problem}")
                self._log.end(ending.cause)
            elif ending.outcome == "interrupted" and change:
                continue
            self._restart_or_fail(attempt, ending, position)

    def _restart_or_fail(self, attempt: Attempt, ending: Ending, began_at: Position | None) -> None:
        try:
            _tell(self._retrying.allow(attempt, ending, began_at))
        except RunError:
            self._fetch_results(attempt)
            raise

    def _gather(self, previous: Attempt | None) -> tuple[Team, Position | None]:
        """Wait for a team, and meanwhile fetch the last save of the `previous` attempt."""
        hosts = self._cluster.everyone
        self._wait_until(lambda: self._must_stop() or all(h.session or h.problem for h in hosts))
        deadline, told = time.monotonic() + self._patience.hosts_seconds, None
        while not self._must_stop():
            try:
                return self._gathering.gather()
            except NotYet as obstacle:
                if previous and previous.has_first_host():
                    self._fetch_results(previous)  # That host may be taken away during the wait.
                    previous, deadline = None, time.monotonic() + self._patience.hosts_seconds
                if time.monotonic() > deadline:
                    raise RunError(
                        f"After {self._patience.hosts_seconds:g} s, {printable(str(obstacle))}.\n"
                        "Mend that, or name other hosts and numbers of ranks, and run "
                        f"{self._job.again}. --elastic-timeout sets how long it waits."
                    ) from None
                if str(obstacle).partition("(")[0] != told:
                    told = str(obstacle).partition("(")[0]
                    _tell(f"waiting, because {obstacle}.")
            time.sleep(_GATHERING_SECONDS)
        raise _Stopped

    def _start(self, team: Team, position: Position | None) -> Attempt:
        number, ranks = self._launch.order["attempt"] + 1, sum(team.values())
        if self._must_stop():
            raise _Stopped
        if number == 1:
            self._log.load()
        self._log.begin(position.step if position else 0, ranks)
        self._launch.order = {"attempt": number, "may_run": True, "must_save": False}
        hosts = self._cluster.everyone  # A guard that has not heard would kill the new processes.
        self._wait_until(lambda: all(h.is_cleared for h in hosts if h.is_local or h in team))
        start = f"from step {position.step:,}" if position else "from the start"
        names = some_of([host.name for host in team])
        _tell(f"starting {ranks} rank{'' if ranks == 1 else 's'} on {names}, {start}.")
        command = self._job.command({h.name: count for h, count in team.items()}, bool(position))
        briefing = Briefing(number, self._counts.planned, self._gathering.run_id, [])
        timeouts = Timeouts(self._patience.start_seconds, self._job.stall_seconds)
        return Attempt(self._launch, team, command, briefing, timeouts)

    def _watch(self, attempt: Attempt) -> str | None:
        """Wait until its processes are gone. Returns the change of hosts, if one has ended it."""
        change = None
        try:
            while not (attempt.is_over() or self._is_impatient()):
                first = attempt.first_rank
                self._log.note_step(first.step)
                self._tell_of_silent_hosts(attempt.team)
                if self._signal_times and not first.can_stop:
                    break  # It has not trained, so there is nothing to save.
                if first.step and not first.outcome and not (change or self._signal_times):
                    change = self._change_of_hosts(attempt)
                    if change:
                        _tell(f"{change}, so the job saves and starts again.")
                if change or self._signal_times:
                    self._launch.order = self._launch.order | {"must_save": True}
                # A new run is in its folder once it can stop.
                is_copied = first.can_stop and not first.outcome
                if self._mirror.follow(attempt.first_host, first.last_save if is_copied else None):
                    self._log.save()
                time.sleep(_TICK_SECONDS)
        finally:
            attempt.kill()
        self._log.note_step(attempt.first_rank.step)
        # No next attempt may begin while a host that is cut off could still be training.
        self._wait_until(lambda: all(h.is_cleared for h in (self._cluster.home, *attempt.team)))
        return change

    def _tell_of_silent_hosts(self, team: Team) -> None:
        """Each cause is told once, since some need the user, such as a changed host key."""
        for host in self._cluster.silent:
            problem = host.problem
            if problem and host not in team and (host.name, problem) not in self._told_problems:
                self._told_problems.add((host.name, problem))
                warn(f"{host.name} does not answer ({problem}). It may join later.")

    def _change_of_hosts(self, attempt: Attempt) -> str | None:
        listed = self._cluster.listed
        leaving = [host.name for host, ranks in attempt.team.items() if listed.get(host, 0) < ranks]
        if leaving:
            return f"the list of hosts no longer has the slots of {some_of(leaving)}"
        usable = self._cluster.usable(steady_seconds=self._launch.host_timeout)
        joining = [host.name for host, slots in usable.items() if slots > attempt.team.get(host, 0)]
        if joining and attempt.rank_count < self._counts.most:
            return f"{some_of(joining)} can take more ranks"
        return None

    def _fetch_results(self, attempt: Attempt) -> str | None:
        """Bring the run's last state to this host. Returns the problem, if there is one."""
        if not attempt.first_rank.last_save:
            return None
        first, home = attempt.first_host, self._cluster.home
        problem = self._mirror.copy(first, home)
        if problem:
            warn(f"the run's last state is only on {first.name}: {problem}.")
            return problem
        self._log.complete_summary()
        second = self._mirror.second_host(first)
        if second and second is not home:
            self._mirror.copy(first, second)
        return None

    def _finish(self) -> int:
        count = len(self._log.restarts)
        seconds = sum(restart["seconds_lost"] for restart in self._log.restarts)
        cost = f" after {count} restart{'' if count == 1 else 's'}, which cost {seconds:,.0f} s"
        _tell(f"ended{cost if count else ''}. Results: {self._job.folder}")
        return 0

    def _note_signal(self, number: int, _: object) -> None:
        if number != signal.SIGUSR1 or not self._signal_times:
            self._signal_times.append(time.monotonic())

    def _must_stop(self) -> bool:
        return bool(self._signal_times) or time.monotonic() > self._job.deadline

    def _is_impatient(self) -> bool:
        """Whether a second signal has come, after which nothing is waited for."""
        times = self._signal_times
        return bool(times) and times[-1] - times[0] > _ECHO_SECONDS

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._is_impatient():
                raise _Stopped
            time.sleep(_TICK_SECONDS)

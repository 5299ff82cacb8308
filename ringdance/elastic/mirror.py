"""Keeps the run on two disks, and brings its newest copy to the host that will have rank 0.

The second disk is the launching host's. If rank 0 writes to that one, it is another host's.
"""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster
from ringdance.elastic.hosts import Agent, Host, last_words
from ringdance.elastic.messages import Message, first_message
from ringdance.utils import warn

WaitUntil = Callable[[Callable[[], bool]], None]
"""Blocks until a condition holds, and raises if the user gives up first."""

_REST_PER_COPYING_SECOND = 4  # So copies leave four fifths of a slow link to training.
_RETRYING_SECONDS = 5


class Survey(NamedTuple):
    """What a host has in the run's folder."""

    copy: Position | None
    is_busy: bool


class _Errand:
    """Agents on some hosts, of which each reads the output of the one before.

    Once it has ended, it has the last one's `message`, or else a `problem`.
    """

    def __init__(self, *tasks: tuple[Host, list[str]], most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self.hosts = [host for host, _ in tasks]
        self.began = time.monotonic()
        self.message: Message | None = None
        self.problem = ""
        self._sessions = [host.session for host in self.hosts]
        self._files = contextlib.ExitStack()
        self._output, *self._errors = (
            self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for _ in range(len(tasks) + 1)
        )
        self._agents: list[Agent] = []
        for (host, words), errors in zip(tasks, self._errors, strict=True):
            pipe = self._agents[-1].stdout if self._agents else None
            stdout = self._output if len(self._agents) + 1 == len(tasks) else subprocess.PIPE
            stdin = pipe or subprocess.DEVNULL
            self._agents.append(host.start_agent(*words, stdin=stdin, stdout=stdout, stderr=errors))
            if pipe:
                pipe.close()

    def has_ended(self) -> bool:
        if not self._agents:
            return True
        pairs = zip(self.hosts, self._sessions, strict=True)
        lost = [host for host, session in pairs if not session or host.session is not session]
        is_running = self._agents[-1].poll() is None
        if is_running and not lost and time.monotonic() - self.began < self._most_seconds:
            return False
        self._output.seek(0)
        self.message = first_message(self._output)
        if lost:
            self.problem = f"{lost[0].name} does not answer"
        elif is_running:
            self.problem = f"it took over {self._most_seconds:g} s, which --elastic-timeout sets"
        else:
            self.problem = self._complaints()
        self.close()
        return True

    def _complaints(self) -> str:
        pairs = zip(self.hosts, map(last_words, self._errors), strict=True)
        said = [
            f"{words} ({host.name})" for host, words in pairs if words not in ("", "Broken pipe")
        ]
        return "; ".join(said) or "its process was killed"

    def close(self) -> None:
        while self._agents:
            agent = self._agents.pop()
            agent.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung disk can hold it.
                agent.wait(_RETRYING_SECONDS)
        self._files.close()


class Mirror:
    """Copies the run between hosts, one copy at a time. Reading or copying may take `most_seconds`.

    Attributes:
        secured: The latest position that has reached the launching host's disk and another one.
    """

    def __init__(self, cluster: Cluster, wait_until: WaitUntil, most_seconds: float) -> None:
        self._cluster, self._wait_until, self._most_seconds = cluster, wait_until, most_seconds
        self.secured: Position | None = None
        self._same_disk: set[frozenset[Host]] = set()
        self._errand: _Errand | None = None
        self._save_in_errand = self._copied_save = ""
        self._rests_until = 0.0
        self._refusing: list[Host] = []
        self._has_failed = self._has_warned = self._has_said_alone = False

    def survey(self) -> tuple[dict[Host, Survey], list[Host]]:
        """Return what each host has, and the hosts that answer but cannot read the run's folder."""
        self.finish()
        hosts = [host for host in self._cluster.everyone if host.session]
        errands = {h: _Errand((h, ["survey"]), most_seconds=self._most_seconds) for h in hosts}
        try:
            self._wait_until(lambda: all(errand.has_ended() for errand in errands.values()))
        finally:
            for errand in errands.values():
                errand.close()
        surveys, unreadable = {}, []
        for host, errand in errands.items():
            if errand.message:
                copy = errand.message["copy"]
                surveys[host] = Survey(Position(*copy) if copy else None, errand.message["is_busy"])
            elif host.session:
                host.problem = f"the run's folder cannot be read: {errand.problem}"
                unreadable.append(host)
        return surveys, unreadable

    def copy(self, source: Host, target: Host) -> str | None:
        """Copy a run that no job is writing. Returns the problem, if there is one."""
        self.finish()
        if self._shares_disk(source, target):
            return None
        errand = self._start(source, target, is_at_rest=True)
        self._wait_until(errand.has_ended)
        return None if self._conclude(errand) else errand.problem

    def second_host(self, first: Host) -> Host | None:
        """Return the host for the second copy, if any that answers has another disk."""
        hosts: Iterable[Host] = [self._cluster.home, *self._cluster.usable(with_set_aside=True)]
        others = [host for host in hosts if host.session and not self._shares_disk(first, host)]
        if self._cluster.home in others:
            return self._cluster.home
        return min(others, key=self._refusing.count, default=None)

    def follow(self, first: Host, last_save: str | None) -> bool:
        """Copy each `last_save` of a running job in the background. True if a copy has ended."""
        errand = self._errand
        if errand and errand.has_ended():
            now = time.monotonic()
            self._rests_until = now + _REST_PER_COPYING_SECOND * (now - errand.began)
            if not self._conclude(errand):
                self._note_failure(errand)
            elif not self._shares_disk(*errand.hosts):
                self._copied_save, self._has_failed = self._save_in_errand, False
            return True
        if errand or not last_save or last_save == self._copied_save:
            return False
        target = self.second_host(first)
        if target and time.monotonic() >= self._rests_until:
            self._save_in_errand = last_save
            self._start(first, target, is_at_rest=False)
        elif not target and self._cluster.silent and not self._has_said_alone:
            self._has_said_alone = True
            warn(f"until another host answers, new checkpoints are only on {first.name}.")
        return False

    def finish(self) -> None:
        """Wait for a copy that is under way."""
        if self._errand:
            self._wait_until(self._errand.has_ended)
            self._conclude(self._errand)
        self._copied_save, self._rests_until = "", 0.0

    def close(self) -> None:
        """Give up a copy that is under way. Its target keeps what it had."""
        if self._errand:
            self._errand.close()

    def _shares_disk(self, one: Host, other: Host) -> bool:
        are_local = one.is_local and other.is_local
        return are_local or one is other or frozenset((one, other)) in self._same_disk

    def _start(self, source: Host, target: Host, is_at_rest: bool) -> _Errand:
        sending = ["send", "at-rest" if is_at_rest else "running"]
        self._errand = _Errand(
            (source, sending), (target, ["receive"]), most_seconds=self._most_seconds
        )
        return self._errand

    def _conclude(self, errand: _Errand) -> bool:
        self._errand = None
        if errand.message is None:
            return False
        if errand.message["copy"] is None:
            self._same_disk.add(frozenset(errand.hosts))
        elif any(self._shares_disk(host, self._cluster.home) for host in errand.hosts):
            self.secured = Position(*errand.message["copy"])
        return True

    def _note_failure(self, errand: _Errand) -> None:
        """One failure is usual while a job ends, or deletes a large classifier's old files."""
        target = errand.hosts[-1]
        self._refusing.append(target)
        self._rests_until = time.monotonic() + _RETRYING_SECONDS
        if self._has_failed and not self._has_warned:
            self._has_warned = True
            warn(
                f"the checkpoint cannot be copied to {target.name}: {errand.problem}. Until a copy "
                "succeeds, the loss of rank 0's disk would set the run back."
            )
        self._has_failed = True

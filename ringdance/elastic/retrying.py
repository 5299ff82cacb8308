"""After a failed attempt: whether there is another, and which hosts it does without."""

from ringdance.elastic.attempt import Attempt, Ending
from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster
from ringdance.elastic.hosts import Host, Session
from ringdance.utils import RunError, printable

_MOST_ERRORS_IN_PLACE = 3


class NotRetried(RunError):
    """The ranks have ended on a mistake, and `exit_code` is theirs."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Retrying:
    """Counts the failures of one launch. `again` names the command that continues the run."""

    def __init__(self, cluster: Cluster, most_restarts: int, again: str) -> None:
        self._cluster, self._most_restarts, self._again = cluster, most_restarts, again
        self._restarts = self._errors_in_place = self._failed_starts = 0
        self._place_of_error: Position | None = None
        self._last_suspect: Host | None = None
        self._proven: dict[Host, Session | None] = {}  # The last team that took a step.

    def note(self, attempt: Attempt) -> None:
        """Call it after each attempt, however that has ended."""
        if attempt.first_rank.step:
            self._proven = attempt.sessions

    def allow(self, attempt: Attempt, ending: Ending, began_at: Position | None) -> str:
        """Return the line that announces a restart, or raise `RunError` if none is due."""
        cause = printable(ending.cause)
        # A host may come back without its GPUs or its data, which its ranks report as a mistake.
        suspects = self._newcomers(attempt) if ending.outcome == "mistake" else []
        if ending.outcome in ("mistake", "diverged") and not suspects:
            raise NotRetried(
                f"The job is not started again, since it would fail in the same way: {cause}.\n"
                f"Correct that as the trainer's message says, and run {self._again}.",
                2 if ending.outcome == "mistake" else 1,
            )
        if ending.outcome in ("error", "mistake"):
            self._count_error(cause, began_at)
        line = f"{cause}."
        if not suspects:  # A host that never suits must not use up a healthy run's restarts.
            self._count_restart(cause)
            line += f" Restart {self._restarts} of at most {self._most_restarts}."
            repeated = self._repeated_suspect(attempt, ending)
            suspects = [repeated] if repeated and len(attempt.team) > 1 else []
        for host in suspects:
            seconds = self._cluster.set_aside(host)
            line += f" For {seconds:g} s, {host.name} is used only if the others are too few."
        return line

    def _newcomers(self, attempt: Attempt) -> list[Host]:
        """The hosts that have joined or reconnected since the run last took a step."""
        if not self._proven:
            return []
        return [host for host, now in attempt.sessions.items() if self._proven.get(host) is not now]

    def _count_restart(self, cause: str) -> None:
        if self._restarts >= self._most_restarts:
            raise RunError(
                f"--max-restarts {self._most_restarts} is used up. The last cause was: {cause}.\n"
                f"To go on from the last checkpoint, run {self._again}."
            )
        self._restarts += 1

    def _count_error(self, cause: str, began_at: Position | None) -> None:
        is_in_place = began_at == self._place_of_error
        self._errors_in_place = self._errors_in_place + 1 if is_in_place else 1
        self._place_of_error = began_at
        if self._errors_in_place >= _MOST_ERRORS_IN_PLACE:
            raise RunError(
                f"The job has failed {_MOST_ERRORS_IN_PLACE} times from the same checkpoint. "
                f"The last cause was {cause}.\nCorrect that, and run {self._again}."
            )

    def _repeated_suspect(self, attempt: Attempt, ending: Ending) -> Host | None:
        """The host that is at fault twice in a row, or a guess if starts fail and none is."""
        is_repeated = ending.suspect is self._last_suspect
        self._last_suspect = ending.suspect
        is_unexplained = not (attempt.first_rank.step or ending.suspect)
        self._failed_starts = self._failed_starts + 1 if is_unexplained else 0
        if self._failed_starts < 2:
            return ending.suspect if is_repeated else None
        # Each host is left out in turn, beginning with the last.
        hosts = list(self._cluster.usable(with_set_aside=True))[::-1]
        guesses_so_far = self._failed_starts - 2
        return hosts[guesses_so_far % len(hosts)] if hosts else None

"""After a failed attempt: whether there is another, and which host it does without."""

from ringdance.elastic.attempt import Attempt, Ending
from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster
from ringdance.elastic.hosts import Host
from ringdance.utils import RunError, printable

_MOST_ERRORS_IN_PLACE = 3


class NotRetried(RunError):
    """The ranks have ended on a mistake, and `exit_code` is theirs."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Retrying:
    """Counts the failures of one launch."""

    def __init__(self, cluster: Cluster, most_restarts: int) -> None:
        self._cluster, self._most_restarts = cluster, most_restarts
        self._restarts = self._errors_in_place = self._fruitless = 0
        self._place_of_error: Position | None = None
        self._last_suspect: Host | None = None

    def allow(self, attempt: Attempt, ending: Ending, began_at: Position | None) -> str:
        """Return the line that announces a restart, or raise `RunError` if none is due."""
        cause = printable(ending.cause)
        if ending.outcome in ("mistake", "diverged"):
            raise NotRetried(
                f"The job is not started again, since it would fail in the same way: {cause}.\n"
                "Correct that as the trainer's message says, and run the command again.",
                2 if ending.outcome == "mistake" else 1,
            )
        if ending.outcome == "error":
            is_in_place = began_at == self._place_of_error
            self._errors_in_place = self._errors_in_place + 1 if is_in_place else 1
            self._place_of_error = began_at
            if self._errors_in_place >= _MOST_ERRORS_IN_PLACE:
                raise RunError(
                    f"The job has failed {_MOST_ERRORS_IN_PLACE} times from the same checkpoint. "
                    f"The last cause was {cause}.\nCorrect that, and run the command again."
                )
        if self._restarts >= self._most_restarts:
            raise RunError(
                f"--max-restarts {self._most_restarts} is used up. The last cause was: {cause}.\n"
                "The same command goes on from the last checkpoint."
            )
        self._restarts += 1
        line = f"{cause}. Restart {self._restarts} of at most {self._most_restarts}."
        suspect = self._repeated_suspect(attempt, ending)
        if suspect and len(attempt.team) > 1:
            seconds = self._cluster.bench(suspect)
            line += f" For {seconds:g} s, {suspect.name} is used only if the others are too few."
        return line

    def _repeated_suspect(self, attempt: Attempt, ending: Ending) -> Host | None:
        """The host that is at fault twice in a row. If jobs fail to start, each has its turn."""
        is_repeated = ending.suspect is self._last_suspect
        self._last_suspect = ending.suspect
        self._fruitless = 0 if attempt.first_rank.step or ending.suspect else self._fruitless + 1
        if self._fruitless > 1:
            hosts = list(self._cluster.usable(with_benched=True))
            return hosts[(1 - self._fruitless) % len(hosts)] if hosts else None
        return ending.suspect if is_repeated else None

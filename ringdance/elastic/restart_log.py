"""Works out what each restart has cost, and keeps the list in the launching host's folder."""

import contextlib
import json
import time
from collections import deque
from pathlib import Path

from ringdance.runs.records import RunRecords
from ringdance.runs.restarts import Restart, read_restarts, write_restarts
from ringdance.utils import atomic_write

_MOST_STEPS_REMEMBERED = 100_000


class RestartLog:
    """Is told of each attempt's start, steps and end.

    Attributes:
        restarts: All of the run's, also those of earlier launches.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.restarts: list[Restart] = []
        self._cause: tuple[float, str] | None = None
        self._step_times: deque[tuple[int, float]] = deque(maxlen=_MOST_STEPS_REMEMBERED)
        self._lost_since: float | None = None
        self._ended = 0.0

    def load(self) -> None:
        """Take over the list of earlier launches."""
        self.restarts = read_restarts(self._folder)

    def begin(self, step: int, ranks: int) -> None:
        """Note that an attempt starts from the checkpoint of `step`."""
        if self._cause is None:
            return
        when, cause = self._cause
        times = self._step_times
        latest_step, latest_time = times[-1] if times else (step, self._ended)
        self._lost_since = next((at for taken, at in times if taken >= step), latest_time)
        steps_lost = max(0, latest_step - step)
        self.restarts.append(
            Restart(
                time=when,
                cause=cause,
                step=step,
                ranks=ranks,
                steps_lost=steps_lost,
                seconds_lost=0,
            )
        )
        times.clear()

    def note_step(self, step: int) -> None:
        """Note the step that the attempt has reached, which is 0 until it has taken one."""
        if step and not (self._step_times and self._step_times[-1][0] == step):
            self._step_times.append((step, time.monotonic()))
            self._stop_counting()

    def end(self, cause: str) -> None:
        """Note that the attempt is over, in case another follows."""
        self._stop_counting()
        self._cause, self._ended = (round(time.time(), 3), cause), time.monotonic()

    def _stop_counting(self) -> None:
        if self._lost_since is not None:
            self.restarts[-1]["seconds_lost"] = round(time.monotonic() - self._lost_since, 1)
            self._lost_since = None
            self.save()

    def save(self) -> None:
        """Write restarts.json, once the run is here. A full disk is no reason to end the launch."""
        with contextlib.suppress(OSError):
            if self.restarts and (self._folder / "last.pt").exists():
                write_restarts(self._folder, self.restarts)

    def complete_summary(self) -> None:
        """Put the final list into summary.json, if the last attempt has left one."""
        self.save()
        file = self._folder / "summary.json"
        with contextlib.suppress(OSError):
            summary = RunRecords.read(self._folder).summary if file.is_file() else {}
            if summary:
                with atomic_write(file) as output:
                    text = json.dumps(summary | {"restarts": self.restarts}, indent=2)
                    output.write(f"{text}\n".encode())

"""When the next checkpoint within an epoch is due."""

import math

from ringdance.config.settings import Stopping

_LEAST_SECONDS = 2.0  # Under --checkpoint-overhead. A restart takes far longer than that.


class SaveTimer:
    """Follows --checkpoint-minutes and --checkpoint-overhead, by the times that it is given."""

    def __init__(self, stopping: Stopping, now: float) -> None:
        self._longest_seconds = 60 * stopping.checkpoint_minutes or math.inf
        self._overhead = stopping.checkpoint_overhead
        self._began, self._pause_seconds = now, 0.0

    def take_due(self, now: float, write_seconds: float) -> bool:
        """Return whether to save, and if so restart. `write_seconds` is of the last save."""
        seconds = self._longest_seconds
        if self._overhead:
            affordable = (self._pause_seconds + write_seconds) / self._overhead
            seconds = min(seconds, max(_LEAST_SECONDS, affordable))
        if now - self._began < seconds:
            return False
        # The ranks' vote takes some steps, and until the save its cost is not known.
        self._began, self._pause_seconds = now, math.inf
        return True

    def note_pause(self, seconds: float) -> None:
        """Note how long training has paused for the save that was due."""
        self._pause_seconds = seconds

    def restart(self, now: float) -> None:
        """Count from `now`, after a checkpoint that this timer has not asked for."""
        self._began = now
        if math.isinf(self._pause_seconds):  # That checkpoint has taken the place of the due one.
            self._pause_seconds = 0.0

"""What this process is doing. The main thread writes it, and the watchdog reads it."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ringdance.runtime.activities import during

T = TypeVar("T")

CONNECTING, STARTING = "connecting", "starting"


@dataclass
class Heartbeat:
    """Tells the watchdog what this rank is doing, and whether it is making progress.

    Attributes:
        phase: What the rank is doing, in words that complete "while ...".
        is_patient: The phase may take any time without counting as a stall.
        beats: A counter that goes up with every sign of progress.
        stall_seconds: The value of --stall-timeout. 0 turns the check off.
        stop_cause: Why this rank wants the run to stop, such as a signal's name.
        can_stop: Training has begun, so the loop will notice `stop_cause` and save a checkpoint.
        began: The start of the job on the monotonic clock, from which --time-limit counts.
        last_save: Names the newest complete checkpoint, on the rank that writes them.
        step: The run's step, once this job has taken one.
    """

    phase: str = STARTING
    is_patient: bool = True
    beats: int = 0
    stall_seconds: float = 0
    stop_cause: str | None = None
    can_stop: bool = False
    began: float = field(default_factory=time.monotonic)
    last_save: str | None = None
    step: int = 0

    def reset(self) -> None:
        """Return to the initial state, for a new job in the same process."""
        vars(self).update(vars(Heartbeat()))

    @contextlib.contextmanager
    def doing(self, phase: str, patient: bool = False) -> Iterator[None]:
        """Set the phase for the length of a block, and note it on any exception from there.

        Wrap slow work in a `patient` block, so that the watchdog does not take it for a hang.
        """
        outer_phase, was_patient = self.phase, self.is_patient
        self.phase, self.is_patient = phase, patient
        self.beats += 1
        try:
            with during(phase):
                yield
        finally:
            self.phase, self.is_patient = outer_phase, was_patient
            self.beats += 1

    def beating(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the same items, and count each as a sign of progress."""
        for item in items:
            self.beats += 1
            yield item


HEARTBEAT = Heartbeat()
"""The process's heartbeat. It is global because signal handlers, which write to it, are too."""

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
    """`beats` counts signs of progress. In a patient phase, a live rank may take any time.

    `stop_cause` is why this rank wants the run to stop, and `can_stop` whether the loop will ask.
    `last_save` names the newest whole checkpoint, on the rank that writes them.
    """

    phase: str = STARTING
    is_patient: bool = True
    beats: int = 0
    stall_seconds: float = 0
    stop_cause: str | None = None
    can_stop: bool = False
    began: float = field(default_factory=time.monotonic)
    last_save: str | None = None

    def reset(self) -> None:
        vars(self).update(vars(Heartbeat()))

    @contextlib.contextmanager
    def doing(self, phase: str, patient: bool = False) -> Iterator[None]:
        before = self.phase, self.is_patient
        self.phase, self.is_patient, self.beats = phase, patient, self.beats + 1
        try:
            with during(phase):
                yield
        finally:
            (self.phase, self.is_patient), self.beats = before, self.beats + 1

    def beating(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.beats += 1
            yield item


HEARTBEAT = Heartbeat()
"""One for the process, as its signals are."""

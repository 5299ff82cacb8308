"""Decides from the ranks' heartbeat messages whether one of them is frozen or stuck."""

import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ringdance.runtime.heartbeat import STARTING
from ringdance.utils import some_of

# While it loads libraries, a rank's watchdog cannot run either.
_LEAST_SILENCE_AT_START_SECONDS = 30
_LONGEST_PLACE = 200


class RankStatus(NamedTuple):
    """Holds the heartbeat message that a rank sends about itself.

    Attributes:
        number: It goes up with each message, which shows that the process is alive.
        host: The name of the rank's host.
        process: The rank's process ID.
        phase: What the rank is doing, as in its `Heartbeat`.
        is_patient: The phase may take any time without counting as a stall.
        beats: It goes up when the rank makes progress.
        waits_for_others: The rank's main thread is in a collective.
        place: The line of code that the main thread is in.
    """

    number: int
    host: str
    process: int
    phase: str
    is_patient: bool
    beats: int
    waits_for_others: bool
    place: str


class StallReport(NamedTuple):
    """Says why the job must end, and which ranks are the `culprits`.

    `is_silence` means that they have stopped sending heartbeats, rather than making progress.
    `ranks` are their numbers.
    """

    message: str
    culprits: list[RankStatus]
    is_silence: bool = False
    ranks: tuple[int, ...] = ()


def main_threads_place() -> tuple[bool, str]:
    """Return whether the main thread is in a collective, and the line of code that it is in."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    place, waits = "", False
    while frame:
        path = Path(frame.f_code.co_filename)
        folder, file = path.parent.name, path.name
        if not place:
            place = f"{frame.f_code.co_name} at {folder}/{file}:{frame.f_lineno}"[:_LONGEST_PLACE]
        # The collectives are in parallel/group.py and parallel/*_group.py.
        if folder == "parallel" and file.endswith("group.py"):
            waits = True
        frame = frame.f_back
    return waits, place


@dataclass
class _LastSeen:
    """Holds a rank's latest status, and when it last showed life and last made progress."""

    status: RankStatus
    heard_at: float
    moved_at: float


class StallDetector:
    """Keeps the latest status of each rank, and finds those that are silent or stuck.

    All times are on the caller's own clock, so the hosts' clocks need not agree.
    """

    def __init__(self) -> None:
        self._ranks: dict[int, _LastSeen] = {}

    def hear(self, rank: int, notice: RankStatus, now: float) -> None:
        """Record a rank's status, which has arrived at the time `now`."""
        known = self._ranks.setdefault(rank, _LastSeen(notice, now, now))
        if notice.number != known.status.number:
            known.heard_at = now
        if notice.beats != known.status.beats:
            known.moved_at = now
        known.status = notice

    def silent(self, now: float, seconds: float) -> StallReport | None:
        """Report the ranks that have sent no heartbeat for `seconds`, or return None.

        Their process has stopped running, or their host is cut off.
        """
        ranks = []
        for rank, known in self._ranks.items():
            allowed_seconds = seconds
            if known.status.phase == STARTING:
                allowed_seconds = max(seconds, _LEAST_SILENCE_AT_START_SECONDS)
            if now - known.heard_at > allowed_seconds:
                ranks.append(rank)
        if not ranks:
            return None
        report = self._report(
            ranks,
            f"No sign of life for {seconds:g} s from",
            "The process is frozen or dead, or the network to its host is down. Check the host",
        )
        return report._replace(is_silence=True)

    def stuck(self, now: float, seconds: float) -> StallReport | None:
        """Report the ranks that the others wait for, if none has made progress for `seconds`.

        It needs the status of every rank. The result is None if the job is not stuck.
        """
        everyone = self._ranks.values()
        if any(known.status.is_patient or now - known.moved_at <= seconds for known in everyone):
            return None
        if any(now - known.heard_at > seconds / 2 for known in everyone):
            return None  # A silent rank is the likelier cause, and `silent` will soon report it.
        ranks = [rank for rank, known in self._ranks.items() if not known.status.waits_for_others]
        remedy = "If one step can take that long, raise --stall-timeout"
        if not ranks:
            ranks = list(self._ranks)
            remedy = "All ranks wait for each other. Check the network, and try NCCL_DEBUG=INFO"
        return self._report(ranks, f"No progress for {seconds:g} s in", remedy)

    def _report(self, ranks: list[int], symptom: str, remedy: str) -> StallReport:
        statuses = {rank: self._ranks[rank].status for rank in sorted(ranks)}
        names = [
            f"rank {rank} ({status.host}) while {status.phase} [{status.place}]"
            for rank, status in statuses.items()
        ]
        message = (
            f"{symptom} {some_of(names, 4)}. The job is ended.\n"
            f"{remedy}. --resume goes on from the last save."
        )
        return StallReport(message, list(statuses.values()), ranks=tuple(statuses))

"""Telling from the ranks' notices whether one of them is frozen or stuck."""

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


class Notice(NamedTuple):
    """A rank's word on itself. Each has a new `number`. `place` is the line of code it is in."""

    number: int
    host: str
    process: int
    phase: str
    is_patient: bool
    beats: int
    waits_for_others: bool
    place: str


class Verdict(NamedTuple):
    message: str
    culprits: list[Notice]
    is_silence: bool = False


def main_threads_place() -> tuple[bool, str]:
    """Whether it is in a collective, and its innermost line."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    place, waits = "", False
    while frame:
        folder, file = ("", "", *Path(frame.f_code.co_filename).parts)[-2:]
        place = place or f"{frame.f_code.co_name} at {folder}/{file}:{frame.f_lineno}"[:200]
        waits |= folder == "parallel" and file.endswith("group.py")
        frame = frame.f_back
    return waits, place


@dataclass
class _Known:
    notice: Notice
    heard_at: float
    moved_at: float


class Stalls:
    """Times are on one rank's own clock, so the hosts' clocks need not agree."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Known] = {}

    def hear(self, rank: int, notice: Notice, now: float) -> None:
        known = self._ranks.setdefault(rank, _Known(notice, now, now))
        if notice.number != known.notice.number:
            known.heard_at = now
        if notice.beats != known.notice.beats:
            known.moved_at = now
        known.notice = notice

    def silent(self, now: float, seconds: float) -> Verdict | None:
        """Ranks whose process has stopped running, or whose host is cut off."""
        at_start = max(seconds, _LEAST_SILENCE_AT_START_SECONDS)
        ranks = [
            rank
            for rank, known in self._ranks.items()
            if now - known.heard_at > (at_start if known.notice.phase == STARTING else seconds)
        ]
        if not ranks:
            return None
        return self._verdict(
            ranks,
            f"No sign of life for {seconds:g} s from",
            "The process is frozen or dead, or the network to its host is down. Check the host",
        )._replace(is_silence=True)

    def stuck(self, now: float, seconds: float) -> Verdict | None:
        """When no rank makes progress: those that the others wait for. It needs all ranks."""
        everyone = self._ranks.values()
        if any(known.notice.is_patient or now - known.moved_at <= seconds for known in everyone):
            return None
        ranks = [rank for rank, known in self._ranks.items() if not known.notice.waits_for_others]
        if any(now - known.heard_at > seconds / 2 for known in everyone):
            return None  # A silent rank is the likelier cause, and its verdict is near.
        return self._verdict(
            ranks or list(self._ranks),
            f"No progress for {seconds:g} s in",
            "If one step can take that long, raise --stall-timeout"
            if ranks
            else "All ranks wait for each other. Check the network, and try NCCL_DEBUG=INFO",
        )

    def _verdict(self, ranks: list[int], symptom: str, remedy: str) -> Verdict:
        notices = {rank: self._ranks[rank].notice for rank in sorted(ranks)}
        names = [f"rank {r} ({n.host}) while {n.phase} [{n.place}]" for r, n in notices.items()]
        message = f"{symptom} {some_of(names, 4)}. The job is ended.\n"
        return Verdict(
            f"{message}{remedy}. --resume goes on from the last save.", [*notices.values()]
        )

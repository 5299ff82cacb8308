"""Lets the ranks agree to save or to stop, when a signal, a timer or a callback asks for it."""

import contextlib
import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from ringdance.config.durations import parse_duration
from ringdance.config.settings import Stopping
from ringdance.parallel import Group
from ringdance.runtime.deferred_sums import DeferredSums, without_waiting
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.save_timer import SaveTimer
from ringdance.runtime.time_limit import slurm_seconds_left

T = TypeVar("T")

ASKED_BY_CALLBACK, TIME_LIMIT = "a callback", "the time limit"

# The margin before the time limit, for shutting down: a fraction of the limit, within these bounds.
_SPARE_SHARE, _LEAST_SPARE_SECONDS, _MOST_SPARE_SECONDS = 0.05, 3.0, 60.0


def _agree_on_deadline(stopping: Stopping, group: Group, now: float) -> float:
    """Return the monotonic time by which the run must have stopped. All ranks must call it."""
    end = math.inf
    if stopping.time_limit:
        end = HEARTBEAT.began + parse_duration(stopping.time_limit)
    if group.rank == 0:
        slurm_seconds = slurm_seconds_left()
        if slurm_seconds is not None:
            end = min(end, now + slurm_seconds)
    # The hosts' clocks differ, so rank 0 sends a duration and not a time.
    seconds_left = group.broadcast_object(end - now)
    end = now + seconds_left
    spare_seconds = _SPARE_SHARE * (end - HEARTBEAT.began)
    spare_seconds = min(max(spare_seconds, _LEAST_SPARE_SECONDS), _MOST_SPARE_SECONDS)
    return end - spare_seconds


class StopController:
    """Decides, by a vote of the ranks after each step, when to save a checkpoint and when to stop.

    `cause` says why the run must stop, or is None. It is the same on all ranks, and so is the
    result of `take_save`. All ranks must call each method except `ask`.

    Several ranks read each vote a step later, or `lead_steps` later if that is more, so that none
    waits for it.
    """

    def __init__(self, stopping: Stopping, group: Group, lead_steps: int = 0) -> None:
        self.cause: str | None = None
        self._group, self._lead_steps = group, without_waiting(group, lead_steps)
        self._votes = DeferredSums(group, "alarms", self._lead_steps)
        self._save_is_due = self._was_cut_short = self._is_asked = False
        self._save_seconds = self._step_seconds = 0.0
        self._recent_seconds: deque[float] = deque(maxlen=self._lead_steps)
        now = time.monotonic()
        self._step_ended = now
        self._timer = SaveTimer(stopping, now)
        self._deadline = _agree_on_deadline(stopping, group, now)

    def _own_cause(self) -> str | None:
        """Return why this rank wants to stop, or None if it does not."""
        if HEARTBEAT.stop_cause:
            return HEARTBEAT.stop_cause
        if self._is_asked:
            return ASKED_BY_CALLBACK
        if math.isinf(self._deadline):
            return None
        # The vote takes `lead_steps` to arrive. Two more steps and two saves must fit after it.
        needed_seconds = self._vote_seconds() + 2 * (self._step_seconds + self._save_seconds)
        if time.monotonic() + needed_seconds >= self._deadline:
            return TIME_LIMIT
        return None

    def _vote_seconds(self) -> float:
        """Estimate `lead_steps` steps. One slow step must not count for each of hundreds."""
        recent = self._recent_seconds
        return max(sum(recent), self._lead_steps * statistics.median_low(recent)) if recent else 0

    def ask(self) -> None:
        """Vote to stop, on behalf of a callback. One rank may call it alone."""
        self._is_asked = True

    def agree_now(self) -> None:
        """Find out at once whether any rank wants to stop, and set `cause` if so."""
        self.cause = self.cause or self._first_cause()

    def after_step(
        self,
        step: int,
        is_writing: bool = False,
        write_failed: bool = False,
        write_seconds: float = 0.0,
    ) -> None:
        """Cast this rank's vote on stopping and saving, and count the votes that have arrived.

        The other arguments describe the checkpoint that rank 0 writes in the background. A failed
        write asks for another save, because that is what reports the error.
        """
        now = time.monotonic()
        if self._step_seconds:  # The first step also loads and compiles.
            self._recent_seconds.append(now - self._step_ended)
        self._step_seconds = now - self._step_ended
        self._step_ended = now
        may_save = self._group.rank == 0 and not is_writing
        is_due = may_save and self._timer.take_due(now, write_seconds)
        wants_stop = self._own_cause() is not None
        wants_save = is_due or write_failed
        vote = torch.tensor([wants_stop, wants_save], dtype=torch.int64)
        self._votes.add(step, vote, self._count)
        self._votes.advance(step)

    def _count(self, votes: torch.Tensor) -> None:
        stop_votes, save_votes = votes.tolist()
        if save_votes:
            self._save_is_due = True
        if stop_votes and not self.cause:
            # Of all causes, only the time limit can lapse between the vote and now.
            self.cause = self._first_cause() or TIME_LIMIT

    def _first_cause(self) -> str | None:
        """Return the cause of the lowest rank that wants to stop, or None."""
        for cause in self._group.allgather_object(self._own_cause()):
            if cause:
                return cause
        return None

    def take_save(self) -> bool:
        """Return whether a timed checkpoint is due, and clear that request."""
        is_due = self._save_is_due
        self._save_is_due = False
        return is_due

    def until_raised(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield batches until this rank wants to stop, since a validation may outlast the job."""
        for batch in batches:
            if self._own_cause():
                self._was_cut_short = True
                return
            yield batch

    def all_got_through(self) -> bool:
        """Return whether every rank got all of its batches from `until_raised`."""
        self._votes.flush()
        cut_short = any(self._group.allgather_object(self._was_cut_short))
        self.agree_now()
        return not cut_short

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Time a block that saves a checkpoint, and restart the checkpoint timer after it."""
        self._votes.flush()
        began = time.monotonic()
        yield
        self._step_ended = time.monotonic()
        self._save_seconds = max(self._save_seconds, self._step_ended - began)
        self._timer.restart(self._step_ended)
        self._save_is_due = False

    @contextlib.contextmanager
    def pausing_to_save(self) -> Iterator[None]:
        """Time the part of a timed checkpoint for which training pauses."""
        began = time.monotonic()
        yield
        self._timer.note_pause(time.monotonic() - began)

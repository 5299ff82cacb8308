"""The ranks' agreement to save, or to stop and save, when a signal or a clock asks one of them."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from ringdance.config.durations import parse_duration
from ringdance.config.settings import Stopping
from ringdance.parallel import Group
from ringdance.runtime.deferred_sums import DeferredSums, without_waiting
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.time_limit import slurm_seconds_left

T = TypeVar("T")

ASKED_BY_CALLBACK, TIME_LIMIT = "a callback", "the time limit"

# Kept back from the time limit for closing down: a share of it, within these seconds.
_SPARE_SHARE, _LEAST_SPARE_SECONDS, _MOST_SPARE_SECONDS = 0.05, 3.0, 60.0


class StopController:
    """All ranks call each method. `cause` and `take_save` are the same on all.

    Several ranks read each step's vote a step later, or `lead_steps` later if that is more.
    """

    def __init__(self, stopping: Stopping, group: Group, lead_steps: int = 0) -> None:
        self.cause: str | None = None
        self._group, self._lead_steps = group, without_waiting(group, lead_steps)
        self._votes = DeferredSums(group, "alarms", self._lead_steps)
        self._save_is_due = self._was_cut_short = self._is_asked = False
        self._save_seconds = self._step_seconds = 0.0
        self._save_interval = 60 * stopping.checkpoint_minutes or math.inf
        self._step_ended = now = time.monotonic()
        self._next_save = now + self._save_interval
        ends = (
            [HEARTBEAT.began + parse_duration(stopping.time_limit)] if stopping.time_limit else []
        )
        if group.rank == 0 and (left := slurm_seconds_left()) is not None:
            ends.append(now + left)
        span = group.broadcast_object(min(ends, default=math.inf) - now)
        spare = _SPARE_SHARE * (now + span - HEARTBEAT.began)
        self._end = now + span - min(max(spare, _LEAST_SPARE_SECONDS), _MOST_SPARE_SECONDS)

    def _own_cause(self) -> str | None:
        needed = 2 * self._save_seconds + (self._lead_steps + 2) * self._step_seconds
        is_late = time.monotonic() + needed >= self._end
        if HEARTBEAT.stop_cause:
            return HEARTBEAT.stop_cause
        if self._is_asked:
            return ASKED_BY_CALLBACK
        return TIME_LIMIT if is_late else None

    def ask(self) -> None:
        """Vote to stop, on behalf of a callback. One rank may call it alone."""
        self._is_asked = True

    def agree_now(self) -> None:
        """Find out at once whether any rank wants to stop."""
        self.cause = self.cause or self._first_cause()

    def after_step(self, step: int, is_writing: bool = False, write_failed: bool = False) -> None:
        """The flags are of rank 0's timed save. A further save is what reports its failure."""
        now = time.monotonic()
        self._step_seconds, self._step_ended = now - self._step_ended, now
        if is_due := self._group.rank == 0 and now >= self._next_save and not is_writing:
            self._next_save = now + self._save_interval
        vote = [self._own_cause() is not None, is_due or write_failed]
        self._votes.add(step, torch.tensor(vote, dtype=torch.int64), self._count)
        self._votes.advance(step)

    def _count(self, votes: torch.Tensor) -> None:
        self._save_is_due |= bool(votes[1])
        if votes[0] and not self.cause:
            self.cause = self._first_cause() or TIME_LIMIT

    def _first_cause(self) -> str | None:
        return next(filter(None, self._group.allgather_object(self._own_cause())), None)

    def take_save(self) -> bool:
        is_due, self._save_is_due = self._save_is_due, False
        return is_due

    def until_raised(self, batches: Iterable[T]) -> Iterator[T]:
        """For a validation, which may outlast the time that is left."""
        for batch in batches:
            if self._own_cause():
                self._was_cut_short = True
                return
            yield batch

    def all_got_through(self) -> bool:
        """After `until_raised`: whether no rank left batches out."""
        self._votes.flush()
        cut_short = any(self._group.allgather_object(self._was_cut_short))
        self.agree_now()
        return not cut_short

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._votes.flush()
        began = time.monotonic()
        yield
        self._step_ended = time.monotonic()
        self._save_seconds = max(self._save_seconds, self._step_ended - began)
        self._next_save, self._save_is_due = self._step_ended + self._save_interval, False

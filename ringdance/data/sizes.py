"""The size of training images as a pure function of the run's position."""

from dataclasses import dataclass

# Each new size makes cuDNN search its algorithms again, so there are few.
_STEP_PIXELS = 16


@dataclass(frozen=True)
class SizeSchedule:
    """From `start` to `final` pixels, between the epochs `grow_from` and `grow_until`."""

    start: int
    final: int
    grow_from: float = 0
    grow_until: float = 0

    def at(self, epochs_done: float) -> int:
        """Return the height of the training images at this position."""
        if epochs_done >= self.grow_until:
            return self.final
        if epochs_done <= self.grow_from:
            return self.start
        share = (epochs_done - self.grow_from) / (self.grow_until - self.grow_from)
        steps = round(share * (self.final - self.start) / _STEP_PIXELS)
        return min(self.final, self.start + steps * _STEP_PIXELS)

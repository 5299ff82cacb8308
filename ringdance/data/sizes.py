"""The size of training images as a pure function of the run's position."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SizeSchedule:
    """From `start` to `final` pixels, between the epochs `grow_from` and `grow_until`."""

    start: int
    final: int
    grow_from: float = 0
    grow_until: float = 0
    step: int = 16  # Each new size makes cuDNN search its algorithms again, so there are few.

    def at(self, epochs_done: float) -> int:
        """Return the height of the training images at this position."""
        if epochs_done >= self.grow_until:
            return self.final
        if epochs_done <= self.grow_from:
            return self.start
        share = (epochs_done - self.grow_from) / (self.grow_until - self.grow_from)
        steps = round(share * (self.final - self.start) / self.step)
        return min(self.final, self.start + steps * self.step)

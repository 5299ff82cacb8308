"""The rules by which --recipe auto spends its time. They only calculate, and measure nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ringdance.training.auto.speed import ImageSeconds

LEAST_EPOCHS, MOST_EPOCHS = 2, 10
WANTED_EPOCHS = 5  # Smaller images and fewer blocks are worth it only until this many fit.
_LEAST_TRAINED_SIDE = 112  # Below this, a probe on larger images is the better use of the time.


class Counts(NamedTuple):
    """The numbers of images in the splits."""

    train: int
    val: int
    test: int


class Method(NamedTuple):
    """The value of --probe, the epochs of fine-tuning, and the `share` of the blocks that train."""

    probe: str
    epochs: int = 0
    share: float = 1.0

    def seconds(self, counts: Counts, each: ImageSeconds) -> float:
        """Estimate the time of the whole run."""
        scored = counts.test + self.epochs * counts.val
        if self.probe != "off":
            scored += counts.train + counts.val
        training = each.scoring + self.share * (each.training - each.scoring)
        return scored * each.scoring + self.epochs * counts.train * training


class Schedule(NamedTuple):
    """A `method` at an image's `side`, with its estimated time."""

    side: int
    method: Method
    seconds: float


def choose_schedule(
    speeds: Mapping[int, ImageSeconds], methods: Sequence[Method], counts: Counts, seconds: float
) -> Schedule:
    """Return the most promising choice that takes at most `seconds`, or else the quickest.

    `speeds` are by the image's side.
    """
    options = [
        Schedule(side, method, method.seconds(counts, each))
        for side, each in speeds.items()
        for method in methods
    ]
    fitting = [option for option in options if option.seconds <= seconds]
    if not fitting:
        return min(options, key=lambda option: option.seconds)
    least_side = min(_LEAST_TRAINED_SIDE, max(speeds))

    def promise(option: Schedule) -> tuple[float, ...]:
        _, epochs, share = option.method
        if option.side < least_side or not epochs:
            return 0, option.side, epochs, share
        return min(epochs, WANTED_EPOCHS), share, option.side, epochs

    return max(fitting, key=promise)

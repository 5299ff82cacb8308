"""The rules by which --recipe auto spends its time. They only calculate, and measure nothing."""

from collections.abc import Mapping
from typing import NamedTuple

from ringdance.training.auto.speed import ImageSeconds

MOST_EPOCHS = 10
LEAST_EPOCHS = 2
_WANTED_EPOCHS = 5  # A smaller image is worth its loss of detail only until this many fit.
_LEAST_TRAINED_SIDE = 112  # Below this, a probe on larger images is the better use of the time.


class Counts(NamedTuple):
    """The numbers of images in the splits."""

    train: int
    val: int
    test: int


class Schedule(NamedTuple):
    """The image's `side`, the value of --probe, the epochs of fine-tuning, and the time of all."""

    side: int
    probe: str
    epochs: int
    seconds: float


def schedule_of(side: int, probe: str, epochs: int, counts: Counts, each: ImageSeconds) -> Schedule:
    """Estimate the time of one choice."""
    scored = counts.test + epochs * counts.val
    if probe != "off":
        scored += counts.train + counts.val
    seconds = scored * each.scoring + epochs * counts.train * each.training
    return Schedule(side, probe, epochs, seconds)


def choose_schedule(
    speeds: Mapping[int, ImageSeconds],
    counts: Counts,
    seconds: float,
    probes: tuple[str, ...],
    epochs: range,
) -> Schedule:
    """Return the most promising choice that takes at most `seconds`, or else the quickest.

    `speeds` are by the image's side. `probes` are the allowed values of --probe, and `epochs` the
    allowed lengths of fine-tuning.
    """
    options = [
        schedule_of(side, probe, count, counts, each)
        for side, each in speeds.items()
        for probe in probes
        for count in ([0] if probe == "only" else epochs)
    ]
    fitting = [option for option in options if option.seconds <= seconds]
    if not fitting:
        return min(options, key=lambda option: option.seconds)
    least_side = min(_LEAST_TRAINED_SIDE, max(speeds))

    def promise(option: Schedule) -> tuple[int, ...]:
        useful_epochs = min(option.epochs, _WANTED_EPOCHS) if option.side >= least_side else 0
        return useful_epochs, option.side, option.epochs

    return max(fitting, key=promise)

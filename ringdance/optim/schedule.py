"""The learning rate as a pure function of the run's position."""

import math
from collections.abc import Callable

import numpy as np

from ringdance.config.settings import Settings

_SHARES_LEFT: dict[str, Callable[[float], float]] = {
    "cosine": lambda gone: (1 + math.cos(math.pi * gone)) / 2,
    "linear": lambda gone: 1 - gone,
    "quadratic": lambda gone: (1 - gone) ** 2,
}


def learning_rate(settings: Settings, epochs_done: float) -> float:
    """Return the learning rate of the step that begins after `epochs_done`, fractions included."""
    return settings.peak_lr * _warmup(settings, epochs_done) * _course(settings, epochs_done)


def _warmup(settings: Settings, epochs_done: float) -> float:
    if epochs_done >= settings.warmup_epochs:
        return 1.0
    start = settings.warmup_start_factor
    return start + (1 - start) * epochs_done / settings.warmup_epochs


def _course(settings: Settings, epochs_done: float) -> float:
    if settings.schedule == "step":
        milestones = settings.lr_milestones or (settings.epochs / 2, settings.epochs * 3 / 4)
        return settings.lr_gamma ** sum(epochs_done >= milestone for milestone in milestones)
    if settings.schedule == "linear" and settings.lr_knots:
        epochs, shares = zip(*settings.lr_knots, strict=True)
        return float(np.interp(epochs_done, epochs, shares))
    if epochs_done <= settings.warmup_epochs:
        return 1.0
    gone = (epochs_done - settings.warmup_epochs) / (settings.epochs - settings.warmup_epochs)
    left = _SHARES_LEFT[settings.schedule](gone)
    return settings.final_lr_factor + (1 - settings.final_lr_factor) * left

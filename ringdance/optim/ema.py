"""An exponential moving average of the model, which is then the one that is scored and saved."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings


class Position(Protocol):
    """What the average needs to know of a run's `Progress`."""

    @property
    def step(self) -> int: ...

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def epochs_done(self) -> float: ...


def update_weight(settings: Settings, progress: Position) -> float:
    """Return how far the average moves to the model after the step that led to `progress`."""
    every = min(settings.ema_every, progress.steps_per_epoch)
    ends_lookahead = settings.lookahead and progress.epochs_done >= settings.epochs
    if progress.step % every and not ends_lookahead:
        return 0.0
    if settings.lookahead:
        return 1 - settings.ema_decay * (progress.epochs_done / settings.epochs) ** 3
    if progress.epochs_done <= settings.warmup_epochs:
        return 1.0
    if settings.ema_decay:
        return 1 - settings.ema_decay
    return -math.expm1(-every / (settings.ema_span * settings.epochs * progress.steps_per_epoch))


class Average:
    """The moving average of the trained parameters, and of this rank's BatchNorm statistics."""

    def __init__(self, model: nn.Module, lookahead: bool = False) -> None:
        self._lookahead = lookahead
        buffers = {name: b for name, b in model.named_buffers() if b.is_floating_point()}
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._live = [*buffers.values(), *weights.values()]
        self._means = [tensor.detach().clone() for tensor in self._live]
        self._buffer_names, self._weight_names = list(buffers), list(weights)

    @torch.no_grad()
    def update(self, weight: float) -> None:
        """Move this share of the way to the model. With lookahead, the model then follows."""
        if weight:
            torch._foreach_lerp_(self._means, self._live, weight)
            if self._lookahead:
                torch._foreach_copy_(self._live, self._means)

    @contextlib.contextmanager
    def in_place_of_the_model(self) -> Iterator[None]:
        """Give the model the averaged values within this context."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, tensor in enumerate(self._live):
            tensor.data, self._means[number] = self._means[number], tensor.data

    @property
    def buffers(self) -> Mapping[str, Tensor]:
        """The averaged buffers, by name."""
        return dict(zip(self._buffer_names, self._means, strict=False))

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The averaged parameters, by name."""
        return dict(zip(self._weight_names, self._means[len(self._buffer_names) :], strict=True))

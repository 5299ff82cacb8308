"""How much memory a rank needs for its weights, their gradients and the optimizer's state."""

from typing import NamedTuple

import torch

from ringdance.config.settings import Settings
from ringdance.optim.optimizers import optimizer_copies
from ringdance.registry import find_strategy


class WeightMemory(NamedTuple):
    """Sizes in the unit in which the weights were given. `state` includes the moving average."""

    weights: float
    gradients: float
    state: float


def training_memory(
    settings: Settings, rank_count: int, device: torch.device, shared: float, others: float = 0
) -> WeightMemory:
    """Estimate one rank's needs in training.

    The strategy combines the gradients of the `shared` weights. The `others`, such as a shard of
    the classifier, never have a gradient in memory.
    """
    weights = shared + others
    gradients = shared
    if rank_count > 1:
        gradients += shared  # For the buckets in which they travel.
    share = find_strategy(settings.strategy).optimizer_share(rank_count)
    state = optimizer_copies(settings, device) * (shared * share + others)
    if settings.ema_decay or settings.ema_span:
        state += weights
    return WeightMemory(weights, gradients, state)

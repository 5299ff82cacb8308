"""The base of the strategies under which each rank has its own weights and optimizer state."""

import contextlib
from typing import Any

import torch

from ringdance.config.settings import Settings
from ringdance.parallel import OwnWeights, mean_over_ranks
from ringdance.registry import find_optimizer
from ringdance.strategies.base import Setup, State, Strategy
from ringdance.strategies.outline import Array, state_outline

WAITING_LAYERS = dict.fromkeys(
    ("--enable-model-parallel", "--sync-bn"), "every forward pass would wait for the other ranks"
)
"""The conflicts of a strategy whose steps do not wait for all ranks."""
_LARGEST_MUON_BOOST = 1.5


def muon_boost(settings: Settings, rank_count: int) -> float:
    """Return the factor on Muon's rate, whose steps have a fixed length but a shorter mean."""
    uses_muon = find_optimizer(settings.optimizer).uses_muon
    return min(_LARGEST_MUON_BOOST, rank_count**0.5) if uses_muon else 1.0


class OwnWeightsStrategy(Strategy):
    """Each rank steps on its own gradient. What is scored and saved is the ranks' mean."""

    sums_gradients = False
    weights: OwnWeights
    """A subclass sets it."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.own_weights = self.named_parameters
        self.skips_together = self.group.size == 1
        self.loss_factor = self.group.size  # So the mean of the ranks' gradients is the batch's.

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        return self.weights.unchanged()

    def pooled(self) -> contextlib.AbstractContextManager[Any]:
        return self.weights.averaged(self.model)

    def distance(self) -> float:
        return self.weights.distance()

    def state_dict(self) -> State:
        """Return the ranks' mean, for another number of ranks to start from."""
        own = self.optimizer.state_dict()
        means = state_outline(own, self.group)
        for name, entries in means.items():
            device, tensors = self.named_parameters[name].device, {}
            for key, entry in entries.items():
                if not isinstance(entry, Array):
                    continue
                tensor = own.get(name, {}).get(key)
                if tensor is None:  # This rank has skipped every step so far.
                    tensor = torch.zeros(entry.shape, dtype=entry.dtype)
                tensors[key] = tensor.to(device)
            averaged = mean_over_ranks(self.group, list(tensors.values()))
            entries.update(zip(tensors, averaged, strict=True))
        return {"optimizer": means}

    def own_state(self) -> State:
        return {"optimizer": self.optimizer.state_dict()}

    def load_own_state(self, own: State) -> None:
        self.optimizer.load_state_dict(own["optimizer"])

"""Each rank steps on its own gradient, and mixes its weights with its peers'."""

import contextlib
from typing import Any

from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Gossip, TopologyError, make_topology, mean_over_ranks
from ringdance.runtime.failures import AgreedFailure
from ringdance.strategies.base import (
    Setup,
    State,
    Strategy,
    outline_of_all,
    scale_gradients,
)
from ringdance.utils import UserError


class GossipStrategy(Strategy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, group = setup.settings, setup.group
        try:
            topology = make_topology(settings.topology, group.hosts())
        except TopologyError as error:
            remedy = "Use --topology base2, which serves any ranks."
            raise AgreedFailure(UserError(f"--topology {error}.\n{remedy}")) from None
        self.gossip = Gossip(
            self.parameters,
            group,
            topology,
            settings.gossip_order,
            settings.gossip_average_every,
            self._bucket_bytes,
        )
        self.optimizer = Optimizer(self._model, settings)
        self.own_weights = self._named
        self.skips_together = group.size == 1
        self.lead_steps = self.gossip.lead_steps
        self.loss_factor = group.size  # So the mean of the ranks' gradients is the batch's.

    def begin_step(self, steps_taken: int) -> None:
        if steps_taken != self.gossip.steps_taken:  # After a resume.
            self.gossip.load_state_dict({"steps_taken": steps_taken})
        self.gossip.start()
        for parameter in self.parameters:
            parameter.grad = None

    def update(self, factor: float) -> None:
        scale_gradients(self.parameters, factor)
        self.gossip.step(*self.optimizer.parts)

    def skip(self) -> None:
        self.gossip.step()

    def pooled(self) -> contextlib.AbstractContextManager[Any]:
        return self.gossip.averaged(self._model)

    def distance(self) -> float:
        return self.gossip.distance()

    def state_dict(self) -> State:
        """The ranks' mean, for another number of ranks to start from."""
        own = self.optimizer.state_dict()
        means = outline_of_all(own, self._group)
        for name, entries in means.items():
            keys = [key for key, count in entries.items() if count is None]
            # A rank that has skipped every step so far has no state yet.
            tensors = [own[name][k] if name in own else 0 * self._named[name].data for k in keys]
            entries.update(zip(keys, mean_over_ranks(self._group, tensors), strict=True))
        return {"optimizer": means}

    def own_state(self) -> State:
        return {"optimizer": self.optimizer.state_dict()}

    def load_own_state(self, own: State) -> None:
        self.optimizer.load_state_dict(own["optimizer"])

"""Each rank steps on its own gradient, and mixes its weights with its peers'."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from ringdance.config.settings import Settings
from ringdance.parallel import Gossip, Group, TopologyError, make_topology, mean_over_ranks
from ringdance.registry import find_optimizer
from ringdance.runtime.failures import AgreedFailure
from ringdance.strategies.base import ALLREDUCE_FLAGS, Setup, State, Strategy, scale_gradients
from ringdance.strategies.outline import Array, state_outline
from ringdance.utils import UserError

_LARGEST_MUON_BOOST = 1.5
_WOULD_WAIT = "every forward pass would wait for the other ranks"


class GossipStrategy(Strategy):
    """Sends weights to a few peers in place of gradients to all, so no step waits for all ranks."""

    own_settings = ("topology", "gossip_order", "gossip_average_every")
    conflicts: ClassVar[Mapping[str, str]] = {
        "--enable-model-parallel": _WOULD_WAIT,
        "--sync-bn": _WOULD_WAIT,
        **dict.fromkeys(ALLREDUCE_FLAGS, "gossip sends no gradients"),
        "--lookahead": "the weights would change while they travel",
    }
    sums_gradients = False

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
            self.bucket_bytes,
        )
        self.own_weights = self.named_parameters
        self.skips_together = group.size == 1
        self.lead_steps = self.gossip.lead_steps
        self.loss_factor = group.size  # So the mean of the ranks' gradients is the batch's.

    @classmethod
    def check_ranks(cls, group: Group) -> None:
        obstacle = group.swap_obstacle()
        if obstacle:
            raise UserError(
                f"--strategy gossip cannot run here: {obstacle}.\n"
                "Launch with mpirun, torchrun or horovodrun without --gloo, or change --strategy."
            )

    @classmethod
    def lr_boost(cls, settings: Settings, rank_count: int) -> tuple[float, str] | None:
        if rank_count == 1 or not find_optimizer(settings.optimizer).uses_muon:
            return None
        # Each rank's step has a fixed length, and the mean of noisy ones is shorter.
        return min(_LARGEST_MUON_BOOST, rank_count**0.5), "Muon under gossip"

    def describe(self) -> str:
        line = f"gossip on {self.settings.topology}, {self.settings.gossip_order}"
        every = self.settings.gossip_average_every
        if every:
            line += f", the exact mean every {every:,} step{'' if every == 1 else 's'}"
        return line

    def begin_step(self, steps_taken: int) -> None:
        if steps_taken != self.gossip.steps_taken:  # After a resume.
            self.gossip.load_state_dict({"steps_taken": steps_taken})
        self.gossip.start()
        super().begin_step(steps_taken)

    def update(self, factor: float) -> None:
        scale_gradients(self.parameters, factor)
        self.gossip.step(*self.optimizer.parts, by_bucket=bool(self.optimizer.spec.steps_by_bucket))

    def skip(self) -> None:
        self.gossip.step()

    def pooled(self) -> contextlib.AbstractContextManager[Any]:
        return self.gossip.averaged(self.model)

    def distance(self) -> float:
        return self.gossip.distance()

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

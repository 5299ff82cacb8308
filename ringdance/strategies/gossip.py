"""Each rank steps on its own gradient, and mixes its weights with its peers'."""

from collections.abc import Mapping
from typing import ClassVar

from ringdance.config.settings import Settings
from ringdance.parallel import Gossip, Group, TopologyError, make_topology
from ringdance.runtime.failures import AgreedFailure
from ringdance.strategies.base import ALLREDUCE_FLAGS, Setup, scale_gradients
from ringdance.strategies.own_weights import WAITING_LAYERS, OwnWeightsStrategy, muon_boost
from ringdance.utils import UserError


class GossipStrategy(OwnWeightsStrategy):
    """Sends weights to a few peers in place of gradients to all, so no step waits for all ranks."""

    own_settings = ("topology", "gossip_order", "gossip_average_every", "wire_bits")
    conflicts: ClassVar[Mapping[str, str]] = {
        **WAITING_LAYERS,
        **dict.fromkeys(ALLREDUCE_FLAGS, "gossip sends no gradients"),
        "--lookahead": "the weights would change while they travel",
    }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, group = setup.settings, setup.group
        try:
            topology = make_topology(settings.topology, group.hosts())
        except TopologyError as error:
            remedy = "Use --topology base2, which serves any ranks."
            raise AgreedFailure(UserError(f"--topology {error}.\n{remedy}")) from None
        if settings.wire_bits != 32 and topology.largest_clique > 2:
            raise AgreedFailure(
                UserError(
                    f"--wire-bits {settings.wire_bits} needs gossip in pairs, and --topology "
                    f"{settings.topology} averages {topology.largest_clique} ranks at once.\n"
                    "Use --topology base2, or --strategy local."
                )
            )
        self.weights = self.gossip = Gossip(
            self.parameters,
            group,
            topology,
            settings.gossip_order,
            settings.gossip_average_every,
            self.bucket_bytes,
            settings.wire_bits,
        )
        self.lead_steps = self.gossip.lead_steps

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
        boost = muon_boost(settings, rank_count)
        return None if boost == 1 else (boost, "Muon under gossip")

    def describe(self) -> str:
        line = f"gossip on {self.settings.topology}, {self.settings.gossip_order}"
        every = self.settings.gossip_average_every
        if every:
            line += f", the exact mean every {every:,} step{'' if every == 1 else 's'}"
        if self.settings.wire_bits != 32:
            line += f", in {self.settings.wire_bits} bits"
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

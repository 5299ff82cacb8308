"""Decentralized training: each rank has its own weights, and mixes them with a few peers'."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .buckets import Bucket, make_buckets, step_parameters
from .group import Group, Wait
from .own_weights import OwnWeights
from .topology import Clique, Topology, make_topology
from .wire import BLOCK, FULL_BITS, Packet, check_bits

ORDERS = ("mix-then-step", "step-then-mix")


@dataclass
class _Exchange:
    """One bucket's weights as they were sent, and room for the peer's or for the clique's sum."""

    sent: Bucket
    received: Bucket
    packets: tuple[Packet, Packet] | None = None
    """Outgoing and incoming, if pairs send rounded weights."""
    is_rounded: bool = False
    clique: Clique | None = None
    wait: Wait | None = None


class Gossip(OwnWeights):
    """Takes the place of `optimizer.step()`. All ranks must begin with the same weights.

        gossip = Gossip(model.parameters(), group)
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            gossip.step(optimizer)
        gossip.settle()

    mix-then-step sends the new weights at the end of a step, and mixes what has arrived in the
    next one, so the exchange runs beside forward and backward. step-then-mix waits for it.
    Every `average_every` steps, the exact mean takes the place of the topology's round.
    With `wire_bits` 16 or 8, pairs send rounded weights. Larger cliques never do.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: Group,
        topology: str | Topology = "base2",
        order: str = "mix-then-step",
        average_every: int = 0,
        bucket_bytes: int = 8 * 2**20,
        wire_bits: int = FULL_BITS,
    ) -> None:
        super().__init__(parameters, group)
        check_bits(wire_bits)
        if order not in ORDERS:
            raise ValueError(f"the order {order} is neither {' nor '.join(ORDERS)}")
        if obstacle := group.swap_obstacle():
            raise NotImplementedError(f"these ranks cannot gossip: {obstacle}")
        if isinstance(topology, str):
            topology = make_topology(topology, group.hosts())
        if topology.size != group.size:
            raise ValueError(f"the topology has {topology.size} ranks, not {group.size}")
        self.topology = topology
        self.steps_taken = 0
        self._average_every = average_every
        self._mixes_first = order == "mix-then-step"
        buckets = make_buckets(self._parameters, bucket_bytes, BLOCK) if group.size > 1 else []
        self._exchanges = [_Exchange(b, Bucket(b.name, b.parameters, BLOCK)) for b in buckets]
        if wire_bits != FULL_BITS:
            for exchange in self._exchanges:
                like = exchange.sent.flat
                exchange.packets = Packet(like, wire_bits), Packet(like, wire_bits)
        self._is_sent = False
        self._everyone = Clique(tuple(range(group.size)), 1 / group.size)
        self._clique_groups = {self._everyone.ranks: group} | self._split_into_cliques()

    def _split_into_cliques(self) -> dict[tuple[int, ...], Group]:
        groups, rank = {}, self._group.rank
        for phase, cliques in enumerate(self.topology.rounds):
            if any(2 < len(clique.ranks) < self._group.size for clique in cliques):
                own = self.topology.clique_of(rank, phase)
                ranks = own.ranks if own else (rank,)
                groups[ranks] = self._group.split(ranks[0])
        return groups

    @property
    def lead_steps(self) -> int:
        """A rank that has ended a step knows that all have ended the one so many before it."""
        return self.topology.reach + 1 if self._group.size > 1 else 0

    def sums_by_nccl(self, device: torch.device) -> bool:
        """Whether this rank's cliques of more than two ranks sum weights on `device` by NCCL."""
        groups = [group for group in self._clique_groups.values() if group.size > 2]
        return all(group.sums_by_nccl(device) for group in groups)

    @torch.no_grad()
    def step(self, *optimizers: torch.optim.Optimizer, by_bucket: bool = True) -> None:
        """Mix the weights with the peers', and take the optimizers' step.

        With no optimizer it only mixes: the peers need this rank even if it skips its step.
        Without `by_bucket`, each optimizer is called only once, as one that counts its calls needs.
        """
        if self._mixes_first and not by_bucket:
            self.start()
            for exchange in self._exchanges:
                self._mix(exchange)
            for optimizer in optimizers:
                optimizer.step()
            for exchange in self._exchanges:
                self._send(exchange, self.steps_taken + 1)
        elif self._mixes_first:
            self.start()
            # Bucket by bucket, so that the link is busy during the optimizers' work too.
            for exchange in self._exchanges:
                self._mix(exchange)
                step_parameters(optimizers, exchange.sent.parameters)
                self._send(exchange, self.steps_taken + 1)
            mixed = {p for exchange in self._exchanges for p in exchange.sent.parameters}
            others = [p for o in optimizers for g in o.param_groups for p in g["params"]]
            step_parameters(optimizers, [p for p in others if p not in mixed])
        else:
            for optimizer in optimizers:
                optimizer.step()
            for exchange in self._exchanges:
                self._send(exchange, self.steps_taken)
            for exchange in self._exchanges:
                self._mix(exchange)
        self.steps_taken += 1

    @torch.no_grad()
    def start(self) -> None:
        """Begin the coming step's exchange, if the step before has not. `step` would do it late."""
        if self._mixes_first and not self._is_sent:
            for exchange in self._exchanges:
                self._send(exchange, self.steps_taken)
            self._is_sent = True

    def settle(self) -> None:
        for exchange in self._exchanges:
            self._wait(exchange)

    def state_dict(self) -> dict[str, int]:
        """What is in flight needs no saving: it is each rank's weights, which are sent again."""
        return {"steps_taken": self.steps_taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """All ranks call it, whenever weights have been loaded."""
        self.settle()
        self.steps_taken, self._is_sent = state["steps_taken"], False

    def _send(self, exchange: _Exchange, step: int) -> None:
        rank, sent, received = self._group.rank, exchange.sent, exchange.received
        is_exact = self._average_every and (step + 1) % self._average_every == 0
        clique = self._everyone if is_exact else self.topology.clique_of(rank, step)
        exchange.clique = clique
        if clique is None:
            return
        torch._foreach_copy_(sent.views, sent.parameters)
        peer = sum(clique.ranks) - rank  # If they are a pair.
        exchange.is_rounded = bool(exchange.packets) and len(clique.ranks) == 2 and not is_exact
        if exchange.packets and exchange.is_rounded:
            outgoing, incoming = exchange.packets
            outgoing.encode(sent.flat)
            exchange.wait = self._group.start_swap(outgoing.content, incoming.content, peer)
        elif len(clique.ranks) == 2:
            exchange.wait = self._group.start_swap(sent.flat, received.flat, peer)
        else:
            among = self._clique_groups[clique.ranks]
            exchange.wait = among.start_ordered_sum(sent.flat, received.flat, f"mix.{sent.name}")

    def _wait(self, exchange: _Exchange) -> None:
        if exchange.wait:
            exchange.wait()
            exchange.wait = None

    def _mix(self, exchange: _Exchange) -> None:
        self._wait(exchange)
        if exchange.clique is None:
            return
        (ranks, weight), received = exchange.clique, exchange.received
        if exchange.packets and exchange.is_rounded:
            # Both move by the same difference, so rounding leaves their mean as it is.
            outgoing, incoming = exchange.packets
            incoming.decode(received.flat).sub_(outgoing.decode(exchange.sent.flat))
            torch._foreach_add_(received.parameters, received.views, alpha=weight)
            return
        if len(ranks) > 2:  # The sum has this rank's weights in it too.
            received.flat.div_(len(ranks))
            weight *= len(ranks)
        torch._foreach_lerp_(received.parameters, received.views, weight)

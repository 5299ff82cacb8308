"""Decentralized training: each rank has its own weights, and mixes them with a few peers'."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .buckets import Bucket, make_buckets, step_parameters
from .group import Group, Wait, mean_over_ranks
from .topology import Clique, Topology, make_topology

ORDERS = ("mix-then-step", "step-then-mix")


@dataclass
class _Exchange:
    """One bucket's weights as they were sent, and room for the peer's or for the clique's sum."""

    sent: Bucket
    received: Bucket
    clique: Clique | None = None
    wait: Wait | None = None


class Gossip:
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
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        group: Group,
        topology: str | Topology = "base2",
        order: str = "mix-then-step",
        average_every: int = 0,
        bucket_bytes: int = 8 * 2**20,
    ) -> None:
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
        self._group, self._average_every = group, average_every
        self._mixes_first = order == "mix-then-step"
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._exchanges = [
            _Exchange(bucket, Bucket(bucket.name, bucket.parameters))
            for bucket in (make_buckets(self._parameters, bucket_bytes) if group.size > 1 else [])
        ]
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
        """Wait for what is in flight, as is due before the program ends. It changes no result."""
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
        if len(clique.ranks) == 2:
            peer = sum(clique.ranks) - rank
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
        if len(ranks) > 2:  # The sum has this rank's weights in it too.
            received.flat.div_(len(ranks))
            weight *= len(ranks)
        torch._foreach_lerp_(received.parameters, received.views, weight)

    def _means(self) -> Iterator[tuple[Tensor, Tensor]]:
        for exchange in self._exchanges:
            own = exchange.sent.parameters
            yield from zip(own, mean_over_ranks(self._group, own), strict=True)

    @torch.no_grad()
    def distance(self) -> float:
        """The root mean square of the ranks' distances to the mean weights. All ranks call it."""
        square = torch.zeros(1, dtype=torch.float64)
        for own, mean in self._means():
            square += (own - mean).norm().item() ** 2
        return (self._group.sum_(square).item() / self._group.size) ** 0.5

    @contextlib.contextmanager
    def averaged(self, model: nn.Module) -> Iterator[nn.Module]:
        """`model` with the ranks' mean weights and pooled statistics, and afterwards as it was.

        All ranks must enter.
        """
        self.settle()
        buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        pooled = _pooled_statistics(model, buffers, self._group)
        replaced: list[tuple[Tensor, Tensor]] = []
        try:
            for tensor, mean in (*self._means(), *zip(buffers, pooled, strict=True)):
                replaced.append((tensor, tensor.data))
                tensor.data = torch.empty_like(tensor).copy_(mean)
            yield model
        finally:
            for tensor, own in replaced:
                tensor.data = own


def _pooled_statistics(model: nn.Module, buffers: Sequence[Tensor], group: Group) -> list[Tensor]:
    """The means of `buffers`. A running variance also gets the variance of the ranks' means."""
    means = dict(zip(buffers, mean_over_ranks(group, buffers), strict=True))
    norms = [m for m in model.modules() if getattr(m, "running_var", None) is not None]
    statistics = [(m.get_buffer("running_mean"), m.get_buffer("running_var")) for m in norms]
    spreads = mean_over_ranks(group, [(own - means[own]).square() for own, _ in statistics])
    for (_, variance), spread in zip(statistics, spreads, strict=True):
        means[variance] += spread
    return list(means.values())

"""Who mixes weights with whom, in each round of gossip."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Clique(NamedTuple):
    """Each of the `ranks` takes the share `weight` from each of the others."""

    ranks: tuple[int, ...]
    weight: float


Round = list[Clique]
"""No rank is in two of its cliques. A rank that is in none keeps its weights."""


class TopologyError(ValueError):
    """The topology is unknown, or cannot serve these ranks."""


@dataclass(frozen=True)
class Topology:
    """The `rounds` repeat. Each of them keeps the mean over the `size` ranks."""

    size: int
    rounds: list[Round]

    def clique_of(self, rank: int, phase: int) -> Clique | None:
        return next((c for c in self.rounds[phase % len(self.rounds)] if rank in c.ranks), None)

    @property
    def largest_clique(self) -> int:
        """The most ranks that average with one another in one round."""
        return max((len(clique.ranks) for cliques in self.rounds for clique in cliques), default=1)

    @functools.cached_property
    def reach(self) -> int:
        """After so many rounds, from any phase, every rank has heard from all others."""
        return max(map(self._reach_from, range(len(self.rounds))))

    def _reach_from(self, phase: int) -> int:
        heard_from, count = [1 << rank for rank in range(self.size)], 0
        while any(ranks.bit_count() < self.size for ranks in heard_from):
            for clique in self.rounds[(phase + count) % len(self.rounds)]:
                joined = functools.reduce(operator.or_, (heard_from[r] for r in clique.ranks))
                for rank in clique.ranks:
                    heard_from[rank] = joined
            count += 1
        return count


def _average(*ranks: int) -> Round:
    return [Clique(ranks, 1 / len(ranks))] if len(ranks) > 1 else []


def _pairs(members: Sequence[int]) -> list[list[tuple[int, int]]]:
    """For each dimension of a hypercube, its edges. The `members` are a power of two."""
    count = len(members)
    bits = (1 << level for level in range(count.bit_length() - 1))
    return [[(members[i], members[i | bit]) for i in range(count) if not i & bit] for bit in bits]


def _hypercube(ranks: Sequence[int]) -> list[Round]:
    return [[Clique(pair, 0.5) for pair in pairs] for pairs in _pairs(ranks)]


def _side_by_side(schedules: Sequence[Sequence[Round]]) -> list[Round]:
    """Rounds in which the `schedules`, which share no rank in any one round, run at once."""
    length = max(map(len, schedules))
    return [[c for s in schedules if at < len(s) for c in s[at]] for at in range(length)]


def _blocks_merged(ranks: Sequence[int]) -> list[Round]:
    """Blocks of 2^k ranks average. Then each, the largest first, trades with all later ranks."""
    blocks, left = [], ranks
    while left:
        size = 1 << (len(left).bit_length() - 1)
        blocks.append((left[:size], left[size:]))
        left = left[size:]
    merges = []
    for turn, (block, later) in enumerate(blocks[:-1]):
        # This weight leaves the block, and the later ranks, each with the mean of them all.
        weight = len(block) / (len(block) + len(later))
        trade = [Clique(pair, weight) for pair in zip(block, later, strict=False)]
        merges.append([*[[]] * turn, trade, *_hypercube(block)])
    within = _side_by_side([_hypercube(block) for block, _ in blocks])
    return within + _side_by_side(merges or [[]])


def _base2(hosts: Sequence[Hashable]) -> list[Round]:
    """Base-2 of Takezawa et al. 2023: one peer a round, and the exact mean after one period."""
    ranks = range(len(hosts))
    width = len(ranks) & -len(ranks)  # The largest power of two that divides them.
    cubes = _side_by_side([_hypercube(ranks[at : at + width]) for at in ranks[::width]])
    return cubes + _side_by_side([_blocks_merged(ranks[at::width]) for at in range(width)])


def _complete(hosts: Sequence[Hashable]) -> list[Round]:
    return [_average(*range(len(hosts)))]


def _ring(hosts: Sequence[Hashable]) -> list[Round]:
    size = len(hosts)
    if size % 2:
        raise TopologyError(f"ring needs an even number of ranks, not {size}")
    return [[Clique((r, (r + 1) % size), 0.5) for r in range(first, size, 2)] for first in (0, 1)]


def _one_peer_exp(hosts: Sequence[Hashable]) -> list[Round]:
    if len(hosts).bit_count() != 1:
        raise TopologyError(f"one-peer-exp needs 1, 2, 4, 8, ... ranks, not {len(hosts)}")
    return _hypercube(range(len(hosts)))


def _alternating_exp_ring(hosts: Sequence[Hashable]) -> list[Round]:
    """A hypercube of hosts. In a round, half of its pairs average, and other hosts only within."""
    members = [[r for r, own in enumerate(hosts) if own == host] for host in dict.fromkeys(hosts)]
    if len(members).bit_count() != 1:
        raise TopologyError(f"alternating-exp-ring needs 1, 2, 4, 8, ... hosts, not {len(members)}")
    if len(set(map(len, members))) > 1:
        raise TopologyError("alternating-exp-ring needs the same number of ranks on every host")
    rounds = []
    for pairs in _pairs(range(len(members))):
        for turn in (1, 0):
            cliques: Round = []
            for number, (one, other) in enumerate(pairs):
                if number % 2 == turn:
                    cliques += _average(*members[one], *members[other])
                else:
                    cliques += _average(*members[one]) + _average(*members[other])
            rounds.append(cliques)
    return rounds or _complete(hosts)


_BUILDERS: dict[str, Callable[[Sequence[Hashable]], list[Round]]] = {
    "base2": _base2,
    "complete": _complete,
    "ring": _ring,
    "one-peer-exp": _one_peer_exp,
    "exp": _one_peer_exp,
    "alternating-exp-ring": _alternating_exp_ring,
}


def make_topology(name: str, hosts: Sequence[Hashable]) -> Topology:
    """`hosts` names the host of each rank. base2 and complete serve any ranks."""
    if name not in _BUILDERS:
        raise TopologyError(f"{name} is none of the topologies {', '.join(_BUILDERS)}")
    return Topology(len(hosts), _BUILDERS[name](hosts) if len(hosts) > 1 else [[]])

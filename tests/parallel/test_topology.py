"""The topologies against their matrices and their published values."""

import itertools

import numpy as np
import pytest

from parallel import TopologyError, make_topology
from tests.support import mixing
from tests.support.mixing import matrices_of

AER = "alternating-exp-ring"


def hosts_of(count, per_host=1):
    return np.repeat(range(count), per_host).tolist()


def rounds_to_the_mean(name, hosts, phase=0, tolerance=1e-14):
    matrices, size = matrices_of(make_topology(name, hosts)), len(hosts)
    product = np.eye(size)
    for count in itertools.count():
        if np.linalg.norm(product - 1 / size, 2) < tolerance:
            return count
        assert count < 1000
        product = matrices[(phase + count) % len(matrices)] @ product


@pytest.mark.parametrize(
    ("name", "hosts", "expected"),
    [
        ("complete", hosts_of(5), mixing.complete(5)),
        *(("ring", hosts_of(n), mixing.ring(n)) for n in (2, 6, 8)),
        *((name, hosts_of(8), mixing.hypercube(8)) for name in ("one-peer-exp", "exp", "base2")),
        ("base2", hosts_of(3), mixing.BASE2_OF_3),
        ("base2", hosts_of(5), mixing.BASE2_OF_5),
        *(
            (AER, hosts_of(count, per_host), mixing.alternating_exp_ring(count, per_host))
            for count, per_host in [(2, 1), (2, 3), (4, 1), (4, 2)]
        ),
        (AER, hosts_of(1, 3), mixing.complete(3)),
        *((name, [0], [np.eye(1)]) for name in ("base2", "complete", "ring", "exp", AER)),
    ],
)
def test_each_round_is_its_matrix(name, hosts, expected):
    np.testing.assert_allclose(matrices_of(make_topology(name, hosts)), expected, atol=1e-15)


def test_every_round_keeps_the_mean():
    cases = [(name, hosts_of(n)) for name in ("base2", "complete") for n in range(1, 65)]
    cases += [("ring", hosts_of(n)) for n in range(2, 65, 2)]
    cases += [(name, hosts_of(2**k, m)) for name in ("exp", AER) for k in range(5) for m in (1, 4)]
    for name, hosts in cases:
        for matrix in matrices_of(make_topology(name, hosts)):
            assert matrix.min() >= 0
            np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1, atol=1e-14)


def test_base2_is_exact_after_one_period_with_one_peer_a_round():
    published = {2: 1, 3: 3, 4: 2, 5: 5, 6: 4, 7: 5, 8: 3, 9: 7, 10: 6, 11: 7, 12: 5, 13: 7}
    published |= {14: 6, 15: 7, 16: 4, 17: 9, 24: 6, 25: 9, 32: 5}
    for size in range(2, 65):
        rounds = make_topology("base2", hosts_of(size)).rounds
        assert rounds_to_the_mean("base2", hosts_of(size)) == len(rounds)
        assert len(rounds) == published.get(size, len(rounds))
        assert {len(clique.ranks) for cliques in rounds for clique in cliques} == {2}
    assert max(rounds_to_the_mean("base2", hosts_of(5), phase) for phase in range(5)) == 9


@pytest.mark.parametrize(
    ("size", "eigenvalue", "norm", "rounds"),
    [
        (4, 0, 0, 2),
        (6, 0.25, 0.5, 21),
        (8, 0.5, 0.707107, 41),
        (16, 0.853553, 0.923880, 176),
        (32, 0.961940, 0.980785, 714),
    ],
)
def test_the_rings_reference_values(size, eigenvalue, norm, rounds):
    first, second = matrices_of(make_topology("ring", hosts_of(size)))
    residual = second @ first - 1 / size
    assert abs(np.linalg.eigvals(residual)).max() == pytest.approx(eigenvalue, abs=1e-6)
    assert np.linalg.norm(residual, 2) == pytest.approx(norm, abs=1e-6)
    assert rounds_to_the_mean("ring", hosts_of(size), tolerance=1e-6) == rounds


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_hypercubes_of_ranks_and_of_hosts_are_exact(levels):
    for phase in range(levels):
        assert rounds_to_the_mean("exp", hosts_of(2**levels), phase) == levels
    assert rounds_to_the_mean(AER, hosts_of(2**levels, 3)) == 2 * levels


def test_hosts_need_not_hold_consecutive_ranks():
    within, _ = make_topology(AER, ["a", "b", "a", "b"]).rounds
    assert [clique.ranks for clique in within] == [(0, 2), (1, 3)]


@pytest.mark.parametrize(
    ("name", "size", "reach"),
    [("complete", 7, 1), ("exp", 16, 4), ("ring", 12, 6), ("base2", 1, 0)],
)
def test_the_rounds_until_each_has_heard_from_all(name, size, reach):
    assert make_topology(name, hosts_of(size)).reach == reach


@pytest.mark.parametrize(
    ("name", "hosts", "cause"),
    [
        ("ring", hosts_of(5), "even number of ranks, not 5"),
        ("exp", hosts_of(6), "ranks, not 6"),
        (AER, hosts_of(3, 2), "hosts, not 3"),
        (AER, [0, 0, 1], "the same number of ranks"),
        ("star", [0], "none of the topologies base2"),
    ],
)
def test_what_a_topology_cannot_serve(name, hosts, cause):
    with pytest.raises(TopologyError, match=cause):
        make_topology(name, hosts)

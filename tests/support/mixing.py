"""The topologies as matrices, from their published definitions."""

import numpy as np


def matrices_of(topology):
    """What the project's rounds do."""
    result = []
    for cliques in topology.rounds:
        matrix = np.eye(topology.size)
        for ranks, weight in cliques:
            assert np.array_equal(matrix[ranks, ranks], np.ones(len(ranks))), "in two cliques"
            matrix[np.ix_(ranks, ranks)] = weight
            matrix[ranks, ranks] = 1 - weight * (len(ranks) - 1)
        result.append(matrix)
    return result


def with_partners(partners, weight=0.5):
    identity = np.eye(len(partners))
    return (1 - weight) * identity + weight * identity[partners]


def complete(size):
    return [np.full((size, size), 1 / size)]


def ring(size):
    ranks = np.arange(size)
    return [with_partners(ranks ^ 1), with_partners((((ranks - 1) ^ 1) + 1) % size)]


def hypercube(size):
    return [with_partners(np.arange(size) ^ 2**k) for k in range(int(np.log2(size)))]


BASE2_OF_3 = [with_partners([1, 0, 2]), with_partners([2, 1, 0], 2 / 3), with_partners([1, 0, 2])]
BASE2_OF_5 = [
    *(within := [with_partners([1, 0, 3, 2, 4]), with_partners([2, 3, 0, 1, 4])]),
    with_partners([4, 1, 2, 3, 0], 4 / 5),
    *within,
]


def alternating_exp_ring(hosts, per_host):
    of_hosts = {
        2: [[0, 1], [1, 0]],
        4: [[0, 1, 3, 2], [1, 0, 2, 3], [0, 3, 2, 1], [2, 1, 0, 3]],
    }
    return [np.kron(with_partners(pairs), *complete(per_host)) for pairs in of_hosts[hosts]]

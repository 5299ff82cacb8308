"""PowerSGD's three properties, and its guards. `check_powersgd` also runs on real ranks."""

import math

import pytest
import torch

from parallel import PowerSgd, SoloGroup
from tests.support.runs import assert_close

SHAPES = {"filters": (12, 5, 2, 2), "matrix": (16, 14), "small": (3, 4), "vector": (7,)}


def make(group, rank=2):
    weights = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    weights["filters"] = weights["filters"].to(memory_format=torch.channels_last)
    return weights, PowerSgd([(n, w.requires_grad_()) for n, w in weights.items()], group, rank)


def noise(ranks):
    return {name: torch.randn(ranks, *shape, dtype=torch.float64) for name, shape in SHAPES.items()}


def estimate(weights, powersgd, gradients, scale=1.0):
    for name, weight in weights.items():
        weight.grad = gradients[name] * scale
    norm = powersgd.reduce(scale)
    if not math.isfinite(norm):
        return None
    powersgd.accept()
    found = {name: weight.grad.clone() for name, weight in weights.items()}
    assert norm == pytest.approx(math.hypot(*(g.norm() for g in found.values())))
    return found


def of_rank_two(name):
    rows, *others = SHAPES[name]
    left, right = (torch.randn(n, 2, dtype=torch.float64) for n in (rows, math.prod(others)))
    return (left @ right.T).view(SHAPES[name])


def check_nothing_is_lost_and_ranks_equal_one(group):
    shared, alone = make(group), make(SoloGroup())
    owed = dict.fromkeys(SHAPES, 0)
    for step in range(20):
        gradients = noise(group.size)
        means = {name: each.mean(0) for name, each in gradients.items()}
        found = estimate(*shared, {n: g[group.rank] for n, g in gradients.items()}, 2.0**step)
        assert_close(found, estimate(*alone, means), 1e-9)
        assert torch.linalg.matrix_rank(found["filters"].flatten(1)) == 2
        owed = {name: owed[name] + means[name] - found[name] for name in SHAPES}
    state = shared[1].state_dict(pooled=True)
    assert set(state) == {"filters", "matrix"}
    for name, rest in owed.items():
        assert_close(rest, state[name]["residual"] if name in state else 0 * rest, 1e-12)


def check_a_low_rank_is_recovered_at_once(group):
    gradients = noise(group.size)
    means = {name: of_rank_two(name) for name in SHAPES}
    own = {name: means[name] + each[group.rank] - each.mean(0) for name, each in gradients.items()}
    assert_close(estimate(*make(group), own), means, 1e-11)


def check_an_overflow_leaves_no_trace(group):
    hit, spared = make(group), make(group)
    for name in SHAPES:
        own = {key: each[group.rank] for key, each in noise(group.size).items()}
        poisoned = own | {name: own[name].clone()}
        if group.rank == group.size - 1:
            poisoned[name].view(-1)[3] = torch.inf
        assert estimate(*hit, poisoned) is None
        assert_close(estimate(*hit, own), estimate(*spared, own), 0)


def check_powersgd(group):
    torch.manual_seed(0)
    check_nothing_is_lost_and_ranks_equal_one(group)
    check_a_low_rank_is_recovered_at_once(group)
    check_an_overflow_leaves_no_trace(group)


def test_on_one_rank():
    check_powersgd(SoloGroup())


def test_zero_gradients_leave_the_search_alive():
    compressor, zeros = make(SoloGroup()), {name: 0 * g[0] for name, g in noise(1).items()}
    for _ in range(2):
        assert_close(estimate(*compressor, zeros), zeros, 0)
    later = {name: of_rank_two(name) for name in SHAPES}
    later["matrix"][:2] = 0  # The rows that the basis of a zero matrix points at.
    assert_close(estimate(*compressor, later), later, 1e-11)


@pytest.mark.parametrize("rank", [1, 3])
def test_the_state_serves_another_rank_of_the_factors(rank):
    before, after = make(SoloGroup()), make(SoloGroup(), rank)
    estimate(*before, {name: each[0] for name, each in noise(1).items()})
    after[1].load_state_dict(before[1].state_dict())
    found = estimate(*after, {name: 0 * each[0] for name, each in noise(1).items()})
    assert torch.linalg.matrix_rank(found["matrix"]) == rank
    owed, rest = (one.state_dict()["matrix"]["residual"] for _, one in (before, after))
    assert_close(found["matrix"] + rest, owed, 1e-12)

"""`Gossip` on real ranks, against numpy. The tests of the strategies launch these."""

import copy
import re
import time

import numpy as np
import torch
from torch import nn

from parallel import Gossip, MpiGroup, make_topology
from tests.support import mixing
from tests.support.launch import ROOT
from tests.support.runs import assert_close

RATE, MOMENTUM, DECAY = 0.1, 0.5, 0.01


def simulated(matrices, targets, order, every, skipped):
    """Rank i minimises |x - targets[step, i]|^2 / 2. Returns all ranks' weights, step by step."""
    weights, velocity = np.zeros((2, *targets.shape[1:]))
    for step, target in enumerate(targets):
        is_exact = every and (step + 1) % every == 0
        matrix = mixing.complete(len(weights))[0] if is_exact else matrices[step % len(matrices)]
        steps = np.array([[(step, rank) != skipped] for rank in range(len(weights))])
        gradient = weights - target
        if order == "mix-then-step":
            weights = matrix @ weights
        velocity = np.where(steps, MOMENTUM * velocity + gradient + DECAY * weights, velocity)
        weights = weights - RATE * velocity * steps
        if order == "step-then-mix":
            weights = matrix @ weights
        yield weights


def check_the_rule(group, topology, matrices):
    targets = np.random.default_rng(0).normal(size=(11, group.size, 29))
    for order, every in [("mix-then-step", 0), ("step-then-mix", 0), ("mix-then-step", 3)]:
        filters = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last)
        weights = [w.double().requires_grad_() for w in (filters, torch.zeros(5))]
        optimizer = torch.optim.SGD(weights, RATE, MOMENTUM, weight_decay=DECAY)
        gossip = Gossip(weights, group, topology, order, every, bucket_bytes=8)
        for step, expected in enumerate(simulated(matrices, targets, order, every, (4, 1))):
            optimizer.zero_grad()
            own = torch.cat([weight.flatten() for weight in weights])
            (own - torch.tensor(targets[step, group.rank])).square().sum().div(2).backward()
            gossip.step(*([] if (step, group.rank) == (4, 1) else [optimizer]))
            own = torch.cat([weight.detach().flatten() for weight in weights])
            assert_close(own, torch.tensor(expected[group.rank]), 1e-13)
        distance = np.sqrt(np.square(expected - expected.mean(0)).sum(1).mean())
        assert abs(gossip.distance() - distance) < 1e-13
        gossip.settle()


def check_the_averaged_model(group):
    """Each rank normalises its own images, so the pooled statistics are those of all images."""
    torch.manual_seed(0)
    images = torch.randn(group.size, 10**4, 3).double() + 3 * torch.randn(group.size, 1, 3)
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=1.0)).double()
    model(images[group.rank])
    nn.init.constant_(model[0].weight, group.rank)
    before = copy.deepcopy(model.state_dict())
    with Gossip(model.parameters(), group).averaged(model):
        assert_close(model[0].weight.tolist(), [(group.size - 1) / 2] * 3, 1e-14)
        assert_close(model[0].running_mean, images.mean((0, 1)), 1e-12)
        assert_close(model[0].running_var, images.var((0, 1)), 1e-3)
    assert_close(model.state_dict(), before, 0)


def check_bytes_move_without_a_wait(group):
    """Neither rank enters MPI, so only the background thread can move them."""
    sent, received = torch.full((2**22,), 1.0 + group.rank), torch.zeros(2**22)
    wait, deadline = group.start_swap(sent, received, group.rank ^ 1), time.monotonic() + 100
    while not received.all():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    wait()
    assert (received == 1 + (group.rank ^ 1)).all()


def check_five_ranks(group):
    check_the_rule(group, "base2", mixing.BASE2_OF_5)
    check_the_rule(group, "complete", mixing.complete(5))
    check_the_averaged_model(group)
    part = group.split(int(group.rank < 2))
    if part.size == 3:
        check_the_rule(part, "base2", mixing.BASE2_OF_3)


def check_six_ranks_without_horovod():
    from mpi4py import MPI

    group = MpiGroup(MPI.COMM_WORLD)
    check_bytes_move_without_a_wait(group)
    check_the_rule(group, "ring", mixing.ring(6))
    by_host = make_topology("alternating-exp-ring", [0, 0, 0, 1, 1, 1])
    check_the_rule(group, by_host, mixing.alternating_exp_ring(2, 3))
    if (part := group.split(int(group.rank < 4))).size == 4:
        check_the_rule(part, "exp", mixing.hypercube(4))
        check_the_rule(part, make_topology("alternating-exp-ring", range(4)), AER_OF_4)

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/strategies.md").read_text(), re.S)
    exec(example[1], found := {})
    assert found["accuracy"] > 0.9


AER_OF_4 = mixing.alternating_exp_ring(4, 1)

if __name__ == "__main__":
    check_six_ranks_without_horovod()

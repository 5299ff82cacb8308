"""`LocalSteps` and rounded gossip on real ranks, against numpy. test_strategies launches these."""

import copy

import numpy as np
import torch

from parallel import Gossip, LocalSteps, OuterStep
from tests.support.runs import assert_close

RATE, MOMENTUM, SKIPPED = 0.1, 0.5, (4, 1)
RULES = [
    (1, 0, OuterStep()),
    (3, 0, OuterStep(0.5)),
    (4, 2, OuterStep(0.6, 0.7, nesterov=True)),
    (3, 3, OuterStep(0.0, 1.3)),
]


def simulated(targets, every, delay, outer):
    """Rank i minimises |x - targets[step, i]|^2 / 2. Yields all ranks' weights, step by step."""
    weights, inner = np.zeros((2, *targets.shape[1:]))
    shared, velocity = np.zeros((2, targets.shape[2]))
    in_flight = {}

    def arrive(step):
        nonlocal weights, shared, velocity
        if step in in_flight:
            sent = in_flight.pop(step)
            change = sent.mean(0) - shared
            velocity = outer.momentum * velocity + change
            direction = change + outer.momentum * velocity if outer.nesterov else velocity
            shared = shared + outer.lr * direction
            weights = shared + (weights - sent)

    for step, target in enumerate(targets, 1):
        steps = np.array([[(step, rank) != SKIPPED] for rank in range(len(weights))])
        inner = np.where(steps, MOMENTUM * inner + weights - target, inner)
        weights = weights - RATE * inner * steps
        arrive(step)
        if step % every == 0:
            in_flight[step + delay] = weights
            arrive(step)
        yield weights


class Walker:
    def __init__(self, group, make_exchange):
        filters = torch.zeros(20, 3, 3, 3).to(memory_format=torch.channels_last)
        self.weights = [w.double().requires_grad_() for w in (filters, torch.zeros(5))]
        self.optimizer = torch.optim.SGD(self.weights, RATE, MOMENTUM)
        self.group, self.exchange = group, make_exchange(self.weights)

    def flat(self):
        return torch.cat([weight.flatten() for weight in self.weights])

    def step(self, step, target):
        self.optimizer.zero_grad()
        (self.flat() - torch.tensor(target[self.group.rank])).square().sum().div(2).backward()
        self.exchange.step(*([] if (step, self.group.rank) == SKIPPED else [self.optimizer]))
        return self.flat().detach()

    def mean(self):
        return self.group.sum_(self.flat().detach()) / self.group.size


def draw_targets(group):
    return np.random.default_rng(0).normal(size=(13, group.size, 545))


def check_the_rule(group):
    targets = draw_targets(group)
    for bits, tolerance in ((32, 1e-13), (16, 2e-4), (8, 5e-2)):
        for rule in RULES:
            walker = Walker(group, lambda w, r=rule, b=bits: LocalSteps(w, group, *r, b, 8))
            for step, expected in enumerate(simulated(targets, *rule), 1):
                own = walker.step(step, targets[step - 1])
                assert_close(own, torch.tensor(expected[group.rank]), tolerance)
            assert bits == 32 or not np.allclose(own, expected[group.rank], rtol=0, atol=1e-9)
            walker.exchange.settle()


def check_rounding_keeps_the_mean(group):
    """With no optimizer and no outer momentum, only the exchange moves the weights."""
    exchanges = [lambda w: LocalSteps(w, group, 2, 1, wire_bits=8)]
    exchanges += [lambda w, b=bits: Gossip(w, group, wire_bits=b) for bits in (16, 8)]
    for make_exchange in exchanges:
        walker = Walker(group, make_exchange)
        if isinstance(walker.exchange, LocalSteps):
            walker.exchange.start()
        torch.manual_seed(group.rank)
        for weight in walker.weights:
            torch.nn.init.normal_(weight)
        mean, distance = walker.mean(), walker.exchange.distance()
        for _ in range(8):
            walker.exchange.step()
        walker.exchange.settle()
        assert_close(walker.mean(), mean, 1e-13)
        assert 0 < walker.exchange.distance() < 0.02 * distance


def check_resuming_with_an_average_in_flight(group):
    targets = draw_targets(group)
    for bits in (32, 8):
        first, second = (
            Walker(group, lambda w, b=bits: LocalSteps(w, group, 4, 3, OuterStep(0.5), b))
            for _ in range(2)
        )
        for step in range(1, 10):
            first.step(step, targets[step])
        first.exchange.settle()
        for source, target in zip(first.weights, second.weights, strict=True):
            target.data.copy_(source)
        second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
        second.exchange.load_state_dict(first.exchange.state_dict())
        second.exchange.settle()
        ends = []
        for walker in (first, second):
            ends.append([walker.step(step, targets[step]) for step in range(10, 13)])
            walker.exchange.settle()
        assert_close(*ends, 0)


def check_local_steps(group):
    check_the_rule(group)
    check_rounding_keeps_the_mean(group)
    check_resuming_with_an_average_in_flight(group)

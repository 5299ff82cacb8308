"""AccumAdam against torch's Adam, and against its rule in numpy."""

import math

import numpy as np
import pytest
import torch

from parallel import AccumAdam, AccumAdamW
from tests.support.runs import assert_close

SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
GRADIENTS = np.random.default_rng(0).normal(size=(11, 5))


def course(kind, **options):
    weight = torch.ones(5, dtype=torch.float64, requires_grad=True)
    optimizer, seen = kind([weight], **SETTINGS, **options), []
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
        seen.append(weight.detach().clone())
        saved, optimizer = optimizer.state_dict(), kind([weight], **SETTINGS, **options)
        optimizer.load_state_dict(saved)
    return torch.stack(seen)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(AccumAdam, torch.optim.Adam), (AccumAdamW, torch.optim.AdamW)]
)
def test_a_window_of_one_is_adam(ours, theirs):
    assert_close(course(ours, window=1), course(theirs), 1e-13)


@pytest.mark.parametrize("kind", [AccumAdam, AccumAdamW])
def test_the_moments_learn_from_each_windows_mean(kind):
    weight, first, second, window, expected = np.ones(5), 0, 0, [], []
    for step, gradient in enumerate(GRADIENTS, 1):
        if kind is AccumAdam:
            gradient = gradient + 0.2 * weight
        else:
            weight = weight * (1 - 0.1 * 0.2)
        k = math.ceil(step / 3)
        m, v = 0.8 * first + 0.2 * gradient, 0.9 * second + 0.1 * gradient**2
        weight = weight - 0.1 * m / (1 - 0.8**k) / (np.sqrt(v / (1 - 0.9**k)) + 1e-3)
        expected.append(weight)
        window.append(gradient)
        if step % 3 == 0:
            mean, window = np.mean(window, axis=0), []
            first, second = 0.8 * first + 0.2 * mean, 0.9 * second + 0.1 * mean**2
    assert_close(course(kind, window=3), torch.tensor(np.array(expected)), 1e-13)

"""Seeding the global random generators for a user's code, which draws from them."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

_WORD = 2**32


def seed_generators(key: int, purpose: int = 0) -> None:
    """Seed the generators of torch (on the CPU), numpy and Python from a 64-bit `key`.

    One key gives unrelated numbers for each `purpose`, and none of them are `Random(key)`'s.
    """
    import torch  # Not at the top, since workers without a user's code do not need it.

    key = (key + (purpose + 1) * 0x9E3779B97F4A7C15) % _WORD**2
    # torch and numpy use the same algorithm and 32 bits of a seed, so each gets its own half.
    high, low = divmod(key, _WORD)
    # torch.manual_seed would seed every kind of device too, and takes hundreds of times as long.
    torch.default_generator.manual_seed(low)
    np.random.seed(high)
    random.seed(key)


def seed_step(seed: int, rank: int, step: int) -> None:
    """Seed Python and numpy for one training step, so that their states need not be saved."""
    random.seed(f"{seed} {rank} {step}")
    np.random.seed(random.getrandbits(32))


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """After this block, the global generators go on as if nothing had been drawn or seeded."""
    import torch

    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)

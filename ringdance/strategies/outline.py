"""Agreeing on what the ranks' optimizers hold, where each has its own state or a slice of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringdance.optim.state import Entries, map_tensors
from ringdance.parallel import Group


class Array(NamedTuple):
    """Stands for a tensor whose values the ranks have yet to combine."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def state_outline(state: Mapping[str, Entries], group: Group) -> dict[str, Entries]:
    """Return each entry that any rank's optimizer `state` has. All ranks call it.

    A tensor becomes an `Array`, unless it is a single number.
    Of single numbers, such as step counts, it gives the largest, and of all else the first rank's.
    """
    own = {
        name: {key: _outlined(value) for key, value in entries.items()}
        for name, entries in state.items()
    }
    outline: dict[str, Entries] = {}
    for of_one_rank in group.allgather_object(own):
        for name, entries in of_one_rank.items():
            known = outline.setdefault(name, {})
            for key, value in entries.items():
                if known.get(key) is None:
                    known[key] = value
                elif isinstance(value, Tensor | int | float):
                    known[key] = max(known[key], value)
    return outline


def _outlined(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return Array(tuple(value.shape), value.dtype)
    return map_tensors(value, Tensor.cpu)

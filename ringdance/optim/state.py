"""An optimizer's state on its way into a checkpoint and back.

It is stored by parameter, so that it does not depend on the groups or the ranks. What an optimizer
keeps for a whole group or for itself, such as a step count, is repeated in each parameter's entry.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ringdance.config.settings import Settings
from ringdance.optim.building import build_stand_in
from ringdance.utils import UserError

Entries = dict[str, Any]
"""The state of one parameter, such as {"step": ..., "exp_avg": ...}."""

_OF_GROUP, _OF_OPTIMIZER = "group/", "optimizer/"
_PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype, Tensor, torch.nn.Parameter)
_WEIGHT_TYPES = (torch.float32, torch.float64)


class OptimizerState:
    """Reads and writes the state of one torch optimizer. Make it before the first step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        # What differs from this later on is state. All else in a group comes from the settings.
        self._first_groups = [_copied(_values_of(group)) for group in optimizer.param_groups]

    def entries(self) -> dict[Tensor, Entries]:
        """Return each parameter's state. The tensors are the live ones."""
        state: Mapping[Any, Any] = self._optimizer.state
        shared = {_OF_OPTIMIZER + key: state[key] for key in state if isinstance(key, str)}
        found = {}
        for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True):
            changed = {
                _OF_GROUP + key: value
                for key, value in _values_of(group).items()
                if key not in first or not _is_same(value, first[key])
            }
            for parameter in group["params"]:
                found[parameter] = {**state.get(parameter, {}), **changed, **shared}
        return found

    def load(self, saved: Mapping[Tensor, Entries]) -> None:
        """Replace all state by `saved`, whose tensors are already where they belong."""
        state: dict[Any, Any] = self._optimizer.state
        state.clear()
        for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True):
            for key in _values_of(group):
                del group[key]
            group.update(_copied(first))
            for parameter in group["params"]:
                for key, value in saved.get(parameter, {}).items():
                    if key.startswith(_OF_GROUP):
                        group[key.removeprefix(_OF_GROUP)] = value
                    elif key.startswith(_OF_OPTIMIZER):
                        state[key.removeprefix(_OF_OPTIMIZER)] = value
                    else:
                        state.setdefault(parameter, {})[key] = value


class StateForm:
    """Knows the types and devices in which an optimizer keeps its state, from a step on stand-ins.

    A checkpoint cannot say so, since a run may resume on another device or in another precision.
    `per_weight` are the keys whose tensors have one number for each weight.
    """

    def __init__(self, settings: Settings, dtype: torch.dtype, device: torch.device) -> None:
        optimizer = build_stand_in(settings, dtype, device).optimizer
        state = OptimizerState(optimizer)
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        with torch.random.fork_rng(devices=[]):
            optimizer.step()
        self.examples: Entries = {}
        of_other_shape = set()
        for parameter, entries in state.entries().items():
            self.examples |= entries
            for key, value in entries.items():
                if not (isinstance(value, Tensor) and value.shape == parameter.shape):
                    of_other_shape.add(key)
        self.per_weight = self.examples.keys() - of_other_shape

    def placed(self, parameter: Tensor, key: str, value: Any) -> Any:
        """Return a stored `value` in the form in which the optimizer keeps it for `parameter`."""
        example = self.examples.get(key)
        if not isinstance(value, Tensor):
            if key in self.per_weight and value is not None:
                raise TypeError(f"the optimizer's {key} is no tensor")
            return map_tensors(value, lambda tensor: tensor.to(parameter.device, copy=True))
        dtype, device = value.dtype, parameter.device
        if isinstance(example, Tensor):
            device = example.device
            if dtype in _WEIGHT_TYPES and example.dtype in _WEIGHT_TYPES:
                dtype = example.dtype
        elif dtype in _WEIGHT_TYPES and value.shape == parameter.shape:
            dtype = parameter.dtype
        if key in self.per_weight or (value.ndim and value.shape == parameter.shape):
            return laid_out_as(parameter, value, dtype)
        return value.to(device, dtype, copy=True)


def laid_out_as(parameter: Tensor, value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `value` with the very strides of `parameter`, since fused kernels walk raw memory."""
    dtype = dtype or parameter.dtype
    wanted = (parameter.shape, parameter.stride(), dtype, parameter.device)
    if (value.shape, value.stride(), value.dtype, value.device) == wanted:
        return value
    return torch.empty_like(parameter, dtype=dtype).copy_(value)


def check_storable(entries: Entries, optimizer_name: str) -> None:
    """Raise `UserError` if `entries` hold what only code could make again."""
    for key, value in entries.items():
        obstacle = _unstorable_type(value) if isinstance(key, str) else type(key)
        if obstacle:
            raise UserError(
                f"The optimizer {optimizer_name} keeps a value of the type {obstacle.__name__} in "
                f"its state ({key}), which a checkpoint cannot hold.\nKeep only tensors, Python's "
                "numbers, text, None, and lists and dicts of those, under keys that are text."
            )


def _unstorable_type(value: Any) -> type | None:
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return next(filter(None, map(_unstorable_type, value)), None)
    return None if type(value) in _PLAIN_TYPES else type(value)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with `change` applied to each tensor in it, also within lists and dicts."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def _copied(value: Any) -> Any:
    return map_tensors(value, torch.clone)


def _values_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return torch.equal(one, other)
    if isinstance(one, dict):
        return _is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or bool(one == other)

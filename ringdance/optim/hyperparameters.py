"""The values that a user's optimizer brings with it, such as its betas, as settings of the run.

A new run adopts them as its defaults. From then on the run's settings are written into the
optimizer's groups, so flags reach it, and the stored settings are those that were used.
"""

from numbers import Real
from typing import Any

import torch
from pydantic import ValidationError

from ringdance.config.settings import Overrides, Settings

# Each setting, with the key of a parameter group that holds it, and its place if that is a pair.
PLACES: dict[str, tuple[str, int | None]] = {
    "peak_lr": ("lr", None),
    "weight_decay": ("weight_decay", None),
    "momentum": ("momentum", None),
    "nesterov": ("nesterov", None),
    "adam_beta1": ("betas", 0),
    "adam_beta2": ("betas", 1),
    "adam_eps": ("eps", None),
}


def own_values(optimizer: torch.optim.Optimizer) -> Overrides:
    """Return the settings that the optimizer's groups hold. Where groups differ, the largest."""
    found = {}
    for name in PLACES:
        values = [_read(group, name) for group in optimizer.param_groups]
        known = [value for value in values if value is not None]
        if known:
            found[name] = max(known)
    return found


def _read(group: dict[str, Any], name: str) -> Any:
    """None if the group has no such value, or one of another form, such as Adafactor's two eps."""
    key, place = PLACES[name]
    value = group.get(key)
    if place is not None:
        is_pair = isinstance(value, tuple | list) and len(value) >= 2
        value = group[key][place] if is_pair else None
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        return None
    try:
        return getattr(Settings.model_validate({name: value}), name)
    except ValidationError:
        return None


def apply_settings(group: dict[str, Any], own: Overrides, settings: Settings) -> None:
    """Write into a group the settings that differ from the optimizer's `own`, but for `lr`."""
    for name, own_value in own.items():
        value = getattr(settings, name)
        key, place = PLACES[name]
        if name == "peak_lr" or value == own_value:
            continue
        # A group that its maker has exempted from weight decay stays exempt.
        if name == "weight_decay" and own_value and not group.get(key):
            continue
        if place is None:
            group[key] = value
        else:
            group[key] = (*group[key][:place], value, *group[key][place + 1 :])

"""State dicts, which may have been saved from a wrapped or compiled model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

_WRAPPER_NAMES = ("module", "_orig_mod")


@dataclass(frozen=True)
class Weights:
    """A state dict, and what its source says about it. None means that it does not say.

    `source` is for messages. `arch` is a name for `architecture`. `classes` is None for
    ImageNet-1k too. `preprocessing` has image_size, resize (the shorter side before the centre
    crop), interpolation, mean and std. It may have image_width, resize_mode, border_colour and
    pixel_range, and has timm's crop_mode if no resize_mode is the same.
    `notes` and `warnings` are for the user.
    `has_earlier_sync_norms` marks a run whose --sync-bn dropped the activations in timm's norms.
    A ringdance checkpoint has `head_settings`, which are its margin and embedding size if it has
    them, and `head_files`, which describe the files of a large classifier.
    """

    source: str
    state: dict[str, Tensor] = field(repr=False)
    arch: str | None = None
    stem: str | None = None
    classes: list[str] | None = None
    preprocessing: dict[str, Any] | None = None
    has_earlier_sync_norms: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    head_settings: dict[str, Any] | None = None
    head_files: list[dict[str, Any]] = field(default_factory=list, repr=False)


def unwrapped(key: str) -> str:
    """Remove from a state dict's key the parts that DDP and torch.compile add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def with_own_prefix(state: Mapping[str, Tensor], own_keys: Collection[str]) -> dict[str, Tensor]:
    """Exchange a prefix that all of `state`'s keys share for the network's, which may be none.

    Keys stay as they are unless more of them then match, so a layer's own name is never cut off.
    """
    given = {unwrapped(key): value for key, value in state.items()}
    own = set(map(unwrapped, own_keys))
    best = given
    for theirs in _shared_prefixes(given):
        for ours in _shared_prefixes(own):
            renamed = {ours + key.removeprefix(theirs): value for key, value in given.items()}
            if len(own & renamed.keys()) > len(own & best.keys()):
                best = renamed
    return best


def _shared_prefixes(keys: Collection[str]) -> list[str]:
    """For keys that all begin with "net.model.", these are "", "net." and "net.model."."""
    first = min(keys, default="")
    starts = (first[: separator.end()] for separator in re.finditer(r"[\W_]", first))
    return ["", *(start for start in starts if all(key.startswith(start) for key in keys))]


def mismatches(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    """Describe each key that is missing, is unknown or has another shape."""
    problems = [f"{key} is missing" for key in own if key not in given]
    for key, value in given.items():
        if key not in own:
            problems.append(f"{key} is not in the model")
        elif value.shape != own[key].shape:
            problems.append(f"{key} has shape {list(value.shape)}, not {list(own[key].shape)}")
    return problems


def first_few(problems: list[str]) -> str:
    """Join the first three problems, and count the rest."""
    more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more


def load_weights(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load all of `state`, ignoring wrappers' names anywhere in a key.

    Any other mismatch raises ValueError, and leaves the model as it was.
    """
    own = model.state_dict()
    own_keys = {unwrapped(key): key for key in own}
    given = {}
    for key, value in state.items():
        # A user's network may have a layer that is named like a wrapper.
        own_key = key if key in own else own_keys.get(unwrapped(key), key)
        given[own_key] = value
    problems = mismatches(own, given)
    if problems:
        raise ValueError(first_few(problems))
    # MNASNet refuses, and other layers convert, a state dict without their version numbers.
    own.update(given)
    model.load_state_dict(own)

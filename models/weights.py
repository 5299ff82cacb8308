"""Loading a state dict that may have been saved from a wrapped or compiled model."""

from collections.abc import Mapping

from torch import Tensor, nn

_WRAPPER_NAMES = ("module", "_orig_mod")


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def load_weights(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load all of `state`, ignoring wrappers' names anywhere in a key.

    Any other mismatch raises ValueError, and leaves the model as it was.
    """
    own = model.state_dict()
    own_keys = {_unwrapped(key): key for key in own}
    given = {own_keys.get(_unwrapped(key), key): value for key, value in state.items()}
    problems = [f"{key} is missing" for key in own if key not in given]
    for key, value in given.items():
        if key not in own:
            problems.append(f"{key} is not in the model")
        elif value.shape != own[key].shape:
            problems.append(f"{key} has shape {list(value.shape)}, not {list(own[key].shape)}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ValueError("; ".join(problems[:3]) + more)
    model.load_state_dict(given)

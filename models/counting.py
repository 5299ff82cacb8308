"""A network's parameters and multiply-adds, counted without weights or arithmetic."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .errors import ModelError, first_line
from .registry import create_meta_model, stem_for


class Counts(NamedTuple):
    """A network's size. `multiply_adds` are those of one image's convolutions and products."""

    parameters: int
    multiply_adds: int


class _SkipUncounted(TorchFunctionMode):
    """These keep their input's shape and count nothing, but take most time on the meta device."""

    _SKIPPED = (F.batch_norm, F.relu, F.hardtanh, torch.Tensor.add_)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function in self._SKIPPED else function(*args, **(kwargs or {}))


def count(name: str, num_classes: int, image_size: int) -> Counts:
    """Count a network's parameters and multiply-adds, with the stem that `image_size` picks."""
    from torch.utils.flop_counter import FlopCounterMode

    model = create_meta_model(name, num_classes, stem_for(image_size), image_size).eval()
    model.requires_grad_(False)
    try:
        with FlopCounterMode(display=False) as counter, _SkipUncounted():
            model(torch.empty(1, 3, image_size, image_size, device="meta"))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"{name} cannot be counted at {image_size} pixels: {first_line(error)}.\n"
            "Try the size that it was designed for."
        ) from error
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Counts(parameters, counter.get_total_flops() // 2)

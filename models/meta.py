"""Building a network without its weights, to learn its names and shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_DRAWS = ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_")


class _WithoutWeights(TorchFunctionMode):
    """Puts what layers allocate with torch.empty on the meta device.

    torch.device("meta") would also take the tensors from which RegNets compute their widths.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        elif getattr(function, "__name__", "") in _DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            # Drawing is slow even there. A real tensor needs it, or trunc_normal_ would never end.
            if tensor.is_meta:
                return tensor
        return function(*args, **kwargs)


def on_meta(build: Callable[[], nn.Module]) -> nn.Module:
    """What `build` returns, on the meta device. The random state stays as it was."""
    with torch.random.fork_rng(devices=[]):
        try:
            with _WithoutWeights():
                model = build()
        except (RuntimeError, NotImplementedError):  # A few of timm's read their weights' values.
            model = build()
    return model.to("meta")

"""CUDA graphs of the training passes, which spare a small network most of its kernel launches."""

from typing import Any

import torch
from torch import Tensor, nn

from ringdance.training.converting.compile_check import Forward


class _Pass(nn.Module):
    """torch replaces the forward of the module that it captures, so each graph gets its own."""

    def __init__(self, model: nn.Module, plain: Forward) -> None:
        super().__init__()
        self.model, self._plain = model, plain

    def forward(self, inputs: Tensor) -> Any:
        return self._plain(inputs)


class GraphedForward:
    """Captures forward and backward at its first call, and replays them for that shape."""

    def __init__(self, model: nn.Module, plain: Forward) -> None:
        self._pass = _Pass(model, plain)
        self._replay: Forward | None = None

    def __call__(self, inputs: Tensor) -> Any:
        if self._replay is None:
            self._replay = self._capture(inputs)
        return self._replay(inputs)

    def _capture(self, inputs: Tensor) -> Forward:
        buffers = list(self._pass.buffers())
        before = [buffer.clone() for buffer in buffers]
        kind = inputs.device.type
        precision = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        try:
            # A cached cast of a weight would stay in the graph as a constant.
            with torch.autocast(kind, *precision, cache_enabled=False):
                return torch.cuda.make_graphed_callables(
                    self._pass,
                    (inputs.clone(),),
                    allow_unused_input=True,
                    capture_error_mode="thread_local",  # Horovod and the loader use the GPU too.
                )
        finally:
            # The passes that warm the graph up have moved BatchNorm's statistics.
            for buffer, old in zip(buffers, before, strict=True):
                buffer.copy_(old)

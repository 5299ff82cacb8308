"""torch's own wrappers in place of ringdance's buckets: --engine ddp, and --data-parallel."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from ringdance import models
from ringdance.parallel import TorchGroup
from ringdance.runtime.precision import autocast
from ringdance.strategies.allreduce import Allreduce
from ringdance.strategies.base import Setup, Strategy


class DdpStrategy(Strategy):
    """Leaves the allreduce to torch's DistributedDataParallel."""

    steps_plainly = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.group, TorchGroup)
        wrap = nn.parallel.DistributedDataParallel
        is_renamed = "forward_sync_buffers" in inspect.signature(wrap).parameters
        # Each rank keeps its BatchNorm statistics, and the weights are equal already.
        options: dict[str, Any] = {
            "forward_sync_buffers" if is_renamed else "broadcast_buffers": False
        }
        self._wrapped = wrap(
            self.model,
            process_group=setup.group.for_buckets,
            bucket_cap_mb=setup.settings.bucket_mb,  # type: ignore[arg-type]
            gradient_as_bucket_view=True,
            init_sync=False,
            find_unused_parameters=models.architecture(setup.settings.arch).custom,
            **options,
        )
        if setup.settings.fp16_allreduce:
            self._wrapped.register_comm_hook(setup.group.for_buckets, fp16_compress_hook)
        self.loss_factor = setup.group.size  # DDP averages.
        self._is_last_pass = False

    def describe(self) -> None:
        """It is plain allreduce, which needs no line."""

    def begin_step(self, steps_taken: int) -> None:
        self.model.zero_grad()
        self._is_last_pass = False

    def expect_last_pass(self) -> None:
        self._is_last_pass = True

    def forward(self, inputs: Tensor) -> Any:
        if self._is_last_pass:
            return self._wrapped(inputs)
        with self._wrapped.no_sync():
            return self._wrapped(inputs)


class _WithAutocast(nn.Module):
    """Enters autocast in the thread that runs `model`.

    nn.DataParallel tells its threads that autocast is on, but not its type, so they would compute
    in float16 where the run has bfloat16 and no loss scale.
    """

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.precision = model, precision

    def forward(self, inputs: Tensor) -> Any:
        with autocast(self.precision, inputs.device):
            return self.model(inputs)


class DataParallelStrategy(Allreduce):
    """Cuts each micro-batch across all the GPUs that this one process sees."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        device = self.parameters[0].device
        others = [n for n in range(torch.cuda.device_count()) if n != device.index]
        # It would move a model that is meant for the CPU.
        stays = device.type == "cpu" and others
        order = [device.index or 0, *others]
        model = _WithAutocast(self.model, setup.settings.precision)
        self._wrapped = model if stays else nn.DataParallel(model, order)

    def forward(self, inputs: Tensor) -> Any:
        return self._wrapped(inputs)

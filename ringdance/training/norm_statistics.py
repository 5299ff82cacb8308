"""Measuring BatchNorm's statistics for the mean of the ranks' weights, which no rank has run."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ringdance.data.batches import Batch, Batches
from ringdance.parallel import Group, pooled_statistics
from ringdance.runs.progress import Progress

_IMAGES = 2048


class NormStatistics(NamedTuple):
    """The running means and variances, by name, for the model after `step`."""

    step: int
    buffers: dict[str, Tensor]

    def put_into(self, model: nn.Module) -> None:
        """Overwrite the model's own."""
        for name, values in self.buffers.items():
            model.get_buffer(name).copy_(values)


def training_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the norms of a model in training mode that gather statistics. Frozen ones do not."""
    norms = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    return [norm for norm in norms if norm.training and norm.track_running_stats]


def latest_batches(batches: Batches, progress: Progress) -> Iterator[Batch]:
    """Give the last batches before `progress` again, so that a resumed run takes the same."""
    epoch, last = divmod(progress.step - 1, progress.steps_per_epoch)
    count = min(last + 1, math.ceil(_IMAGES / progress.global_batch_size))
    first_sample = (last + 1 - count) * progress.global_batch_size
    return itertools.islice(batches.train(epoch, first_sample), count)


@torch.no_grad()
def measure(
    model: nn.Module, norms: Sequence[_BatchNorm], batches: Iterable[Batch], group: Group, step: int
) -> NormStatistics:
    """Average the statistics of `norms` over all ranks' `batches`. `model` is in eval mode.

    Dropout stays off. The model's own statistics are overwritten.
    """
    settings = [(norm.momentum, norm.get_buffer("num_batches_tracked").clone()) for norm in norms]
    passes = (one.inputs for batch in batches for one in batch.passes if len(one.inputs))
    try:
        for count, inputs in enumerate(passes, 1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            model(inputs)
    finally:
        for norm, (momentum, tracked) in zip(norms, settings, strict=True):
            norm.training, norm.momentum = False, momentum
            norm.get_buffer("num_batches_tracked").copy_(tracked)
    buffers = {name: b for name, b in model.named_buffers() if b.is_floating_point()}
    pooled = pooled_statistics(model, list(buffers.values()), group)
    return NormStatistics(step, dict(zip(buffers, pooled, strict=True)))

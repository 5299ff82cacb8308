"""One rank's batches for training and validation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ringdance.data.augment import Augmentation, Preprocessor
from ringdance.data.images import ImageData
from ringdance.data.order import BatchPlan, epoch_order


class Pass(NamedTuple):
    """What one forward pass takes: `inputs` (N x 3 x S x S) and `labels` (N)."""

    inputs: Tensor
    labels: Tensor


class Batch(NamedTuple):
    """This rank's part of one optimizer step."""

    passes: list[Pass]
    global_size: int


@dataclass(frozen=True)
class Batches:
    data: ImageData
    plan: BatchPlan
    rank: int
    seed: int
    augmentation: Augmentation
    preprocess: Preprocessor
    val_batch_size: int

    def train(self, epoch: int, samples_done: int) -> Iterator[Batch]:
        """What is left of `epoch` after `samples_done`. Its last partial batch is dropped."""
        split, global_size = self.data.train, self.plan.global_size
        device = split.labels.device
        order = torch.from_numpy(epoch_order(self.seed, epoch, len(split))).to(device)
        draws = self.augmentation.draw(self.seed, epoch, len(split)).to(device)
        positions = self.plan.positions(self.rank)
        sizes = [len(part) for part in positions]
        for start in range(samples_done, len(split) - global_size + 1, global_size):
            samples = order[start + positions[0].start :][: sum(sizes)]
            images, labels = split.take(samples)
            inputs = self.preprocess(self.augmentation.apply(images, draws[samples]))
            yield Batch(list(map(Pass, inputs.split(sizes), labels.split(sizes))), global_size)

    def val(self) -> Iterator[Pass]:
        """This rank's turns among the validation batches.

        The batches are the same on any number of ranks, so that even their rounding is.
        """
        split, size = self.data.val, self.val_batch_size
        for start in range(self.rank * size, len(split), self.plan.ranks * size):
            samples = torch.arange(start, min(start + size, len(split)), device=split.labels.device)
            images, labels = split.take(samples)
            yield Pass(self.preprocess(images), labels)

    def first_inputs(self, count: int) -> Tensor:
        """The first training images without augmentation, for layers that start from the data."""
        return self.preprocess(self.data.train.images[:count])

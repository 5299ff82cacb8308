"""One rank's batches for training and validation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringdance.data.images import ImageData
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Loader
from ringdance.data.order import BatchPlan, Share, epoch_views
from ringdance.data.sizes import SizeSchedule
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Augmentation, Preprocessor
from ringdance.data.transforms.mixing import Mixing
from ringdance.data.uploads import Uploader
from ringdance.utils import chunks


class MicroBatch(NamedTuple):
    """What one forward pass takes: `inputs` (N x C x H x W) and `labels` (N)."""

    inputs: Tensor
    labels: Tensor

    @property
    def targets(self) -> list[tuple[Tensor, float]]:
        """Labels with their shares of the loss, the larger share first."""
        return [(self.labels, 1.0)]


class MixedMicroBatch(MicroBatch):
    """Each input is `share` of an image with `labels`, and the rest one with `other_labels`."""

    other_labels: Tensor
    share: float

    @classmethod
    def of(
        cls, inputs: Tensor, labels: Tensor, other_labels: Tensor, share: float
    ) -> "MixedMicroBatch":
        """Make one whose `labels` are those with the larger share."""
        if share < 0.5:
            labels, other_labels, share = other_labels, labels, 1 - share
        mixed = cls(inputs, labels)
        mixed.other_labels, mixed.share = other_labels, share
        return mixed

    @property
    def targets(self) -> list[tuple[Tensor, float]]:
        return [(self.labels, self.share), (self.other_labels, 1 - self.share)]


class Batch(NamedTuple):
    """This rank's part of one optimizer step."""

    passes: list[MicroBatch]
    global_size: int


@dataclass(frozen=True)
class Batches:
    """Without a `loader`, the images lie on the device, and whole batches are augmented there."""

    data: Data
    plan: BatchPlan
    rank: int
    seed: int
    augmentation: Augmentation
    preprocess: Preprocessor
    val_batch_size: int
    loader: Loader | DatasetLoader | None = None
    mixing: Mixing = field(default_factory=Mixing)
    repeats: int = 1
    train_sizes: SizeSchedule | None = None
    uploader: Uploader | None = None

    def train(self, epoch: int, samples_done: int) -> Iterator[Batch]:
        """What is left of `epoch` after `samples_done`. Its last partial batch is dropped."""
        first_step = samples_done // self.plan.global_size
        share = self._share(epoch, first_step)
        sizes = [len(part) for part in self.plan.positions(self.rank)]
        taken = self.loader.train(share, self.augmentation) if self.loader else self._take(share)
        for step, (images, labels) in enumerate(taken):
            inputs = self.preprocess(images, share.sizes[step])
            self.mixing.erase_(inputs, self.seed, epoch, share.views[step], self.uploader)
            own = self.mixing.mix_(inputs, self.seed, epoch, first_step + step)
            passes = list(map(MicroBatch, inputs.split(sizes), labels.split(sizes)))
            if own < 1:
                paired = zip(passes, labels.roll(1).split(sizes), strict=True)
                passes = [MixedMicroBatch.of(*unmixed, others, own) for unmixed, others in paired]
            yield Batch(passes, self.plan.global_size)

    def _share(self, epoch: int, first_step: int) -> Share:
        count, global_size = len(self.data.train), self.plan.global_size
        steps, positions = count // global_size, self.plan.positions(self.rank)
        everyone = epoch_views(self.seed, epoch, count, self.repeats)[: steps * global_size]
        own = everyone.reshape(steps, -1)[first_step:, positions[0].start : positions[-1].stop]
        views = np.ascontiguousarray(own)
        schedule = self.train_sizes or SizeSchedule(self.preprocess.size, self.preprocess.size)
        sizes = [schedule.at(epoch + step / steps) for step in range(first_step, steps)]
        return Share(self.seed, epoch, views % count if self.repeats > 1 else views, views, sizes)

    def _take(self, share: Share) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(self.data, ImageData)
        split = self.data.train
        draws = self.augmentation.draw_at(self.seed, share.epoch, share.views)
        uploader = self.uploader or Uploader(split.labels.device)
        on_device = (uploader.upload(torch.from_numpy(array)) for array in (share.samples, draws))
        for samples, shifts in zip(*on_device, strict=True):
            images, labels = split.take(samples)
            yield self.augmentation.apply(images, shifts), labels

    def val(self) -> Iterator[MicroBatch]:
        """This rank's turns among the validation batches.

        The batches are the same on any number of ranks, so that even their rounding is.
        """
        turns = chunks(range(len(self.data.val)), self.val_batch_size)[self.rank :: self.plan.ranks]
        taken = self.loader.val(turns) if self.loader else map(self._take_val, turns)
        for images, labels in taken:
            yield MicroBatch(self.preprocess(images), labels)

    def _take_val(self, turn: range) -> tuple[Tensor, Tensor]:
        assert isinstance(self.data, ImageData)
        split = self.data.val
        return split.take(torch.arange(turn.start, turn.stop, device=split.labels.device))

    def first_inputs(self, count: int) -> Tensor:
        """The first training images without augmentation, for layers that start from the data."""
        if self.loader:
            return self.preprocess(self.loader.first_images(count))
        assert isinstance(self.data, ImageData)
        split = self.data.train if len(self.data.train) else self.data.val
        return self.preprocess(split.images[:count])

    def close(self) -> None:
        """End the loader's workers."""
        if self.loader:
            self.loader.close()

"""One rank's batches for training and validation."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.balancing import balanced_views
from ringdance.data.images import ImageData, Split
from ringdance.data.loaders.dataset_loader import DatasetLoader
from ringdance.data.loaders.loader import Loader
from ringdance.data.order import BatchPlan, Share, epoch_views
from ringdance.data.sizes import SizeSchedule
from ringdance.data.splits import (
    Data,
    SampleNumbers,
    Samples,
    host_labels,
    named_splits,
    targets_of,
)
from ringdance.data.transforms.augment import Augmentation, Preprocessor
from ringdance.data.transforms.jitter import Jitter
from ringdance.data.transforms.mixing import Mixing
from ringdance.data.uploads import Uploader
from ringdance.utils import chunks


class MicroBatch(NamedTuple):
    """What one forward pass takes: `inputs` (N x C x H x W) and `labels` (N).

    In multi-label data, `labels` (N x C) has 1 for each class of an image, and otherwise 0.
    """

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
    balanced: bool = False
    jitter: Jitter = field(default_factory=Jitter)

    def train(self, epoch: int, samples_done: int) -> Iterator[Batch]:
        """What is left of `epoch` after `samples_done`. Its last partial batch is dropped."""
        first_step = samples_done // self.plan.global_size
        share = self._share(epoch, first_step)
        sizes = [len(part) for part in self.plan.positions(self.rank)]
        taken = self.loader.train(share, self.augmentation) if self.loader else self._take(share)
        for step, (images, labels) in enumerate(taken):
            inputs = self.preprocess(images, share.sizes[step])
            self.jitter.apply_(inputs, self.seed, epoch, share.views[step], self.uploader)
            self.mixing.erase_(inputs, self.seed, epoch, share.views[step], self.uploader)
            own = self.mixing.mix_(inputs, self.seed, epoch, first_step + step)
            passes = list(map(MicroBatch, inputs.split(sizes), labels.split(sizes)))
            if own < 1:
                paired = zip(passes, labels.roll(1, 0).split(sizes), strict=True)
                passes = [MixedMicroBatch.of(*unmixed, others, own) for unmixed, others in paired]
            yield Batch(passes, self.plan.global_size)

    def _share(self, epoch: int, first_step: int) -> Share:
        count, global_size = len(self.data.train), self.plan.global_size
        steps, positions = count // global_size, self.plan.positions(self.rank)
        everyone = self._views_of_all_ranks(epoch)[: steps * global_size]
        own = everyone.reshape(steps, -1)[first_step:, positions[0].start : positions[-1].stop]
        views = np.ascontiguousarray(own)
        schedule = self.train_sizes or SizeSchedule(self.preprocess.size, self.preprocess.size)
        sizes = [schedule.at(epoch + step / steps) for step in range(first_step, steps)]
        return Share(self.seed, epoch, views % count, views, sizes)

    def _views_of_all_ranks(self, epoch: int) -> NDArray[np.int64]:
        if self.balanced:
            labels, label_sets = self._train_labels, self.data.label_sets
            return balanced_views(self.seed, epoch, labels, label_sets, self.repeats)
        return epoch_views(self.seed, epoch, len(self.data.train), self.repeats)

    def _take(self, share: Share) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(self.data, ImageData)
        split = self.data.train
        draws = self.augmentation.draw_at(self.seed, share.epoch, share.views)
        uploader = self.uploader or Uploader(split.labels.device)
        on_device = (uploader.upload(torch.from_numpy(array)) for array in (share.samples, draws))
        for step, (samples, shifts) in enumerate(zip(*on_device, strict=True)):
            images, labels = split.take(samples)
            if self.data.label_sets is not None:
                labels = self._multi_hot(self._train_labels[share.samples[step]], uploader)
            yield self.augmentation.apply(images, shifts), labels

    @functools.cached_property
    def _train_labels(self) -> NDArray[np.integer]:
        """A copy on the host, so that no step has to wait for the device."""
        return host_labels(self.data.train)

    def _multi_hot(self, labels: NDArray[np.integer], uploader: Uploader) -> Tensor:
        return uploader.upload(torch.from_numpy(targets_of(self.data, labels)))

    def val(self) -> Iterator[MicroBatch]:
        """This rank's turns among the validation batches.

        The batches are the same on any number of ranks, so that even their rounding is.
        """
        turns = self._turns(self.data.val)
        taken = self.loader.val(turns) if self.loader else self._take_turns(self.data.val, turns)
        return self._preprocessed(taken)

    def test(self) -> Iterator[MicroBatch]:
        """As `val`, for the test split."""
        turns = self._turns(self.data.test)
        taken = self.loader.test(turns) if self.loader else self._take_turns(self.data.test, turns)
        return self._preprocessed(taken)

    def unchanged(
        self, name: str, batches: Sequence[SampleNumbers]
    ) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Give the readable samples of each of a split's `batches`, with their plain inputs."""
        split: Any = named_splits(self.data)[name]
        if self.loader:
            for samples, images in self.loader.readable(split, name, batches):
                yield samples, self.preprocess(images) if len(samples) else images
            return
        for samples in map(np.asarray, batches):
            images, _ = split.take(torch.from_numpy(samples).to(split.labels.device))
            yield samples, self.preprocess(images)

    def scored_samples(self, split: Samples) -> NDArray[np.int64]:
        """Return the numbers of the samples that `val` or `test` has just given of its `split`."""
        samples = np.fromiter(itertools.chain(*self._turns(split)), np.int64)
        if isinstance(self.loader, Loader):
            samples = samples[~np.isin(samples, self.loader.left_out)]
        return samples

    def _turns(self, split: Samples) -> Sequence[range]:
        return chunks(range(len(split)), self.val_batch_size)[self.rank :: self.plan.ranks]

    def _preprocessed(self, taken: Iterable[tuple[Tensor, Tensor]]) -> Iterator[MicroBatch]:
        for images, labels in taken:
            yield MicroBatch(self.preprocess(images), labels)

    def _take_turns(
        self, split: Samples, turns: Sequence[range]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        assert isinstance(split, Split)
        device = split.labels.device
        set_numbers = None if self.data.label_sets is None else host_labels(split)
        for turn in turns:
            images, labels = split.take(torch.arange(turn.start, turn.stop, device=device))
            if set_numbers is not None:
                uploader = self.uploader or Uploader(device)
                labels = self._multi_hot(set_numbers[turn.start : turn.stop], uploader)
            yield images, labels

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

"""The batches of a user's own `Dataset`s."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.loaders.slots import BatchSlots, Request
from ringdance.data.order import Draw, Share, hashes_at
from ringdance.data.own.dataset_data import DatasetData, DatasetSplit
from ringdance.data.own.rendering import ItemChunkRenderer, ItemRenderer, ItemView
from ringdance.data.pixels.views import Rendering
from ringdance.data.splits import TRAINING, VALIDATION, SampleNumbers
from ringdance.data.transforms.augment import Augmentation
from ringdance.data.uploads import Uploader

_TRAIN_READER, _VAL_READER = 0, 1


class DatasetLoader:
    """Gives labels and images on the device: bytes (N x H x W x 3), or floats (N x C x H x W).

    `largest_batches` has the count and the height of the largest batches. `broken` stays empty,
    because an item that cannot be loaded ends the run.
    """

    def __init__(
        self,
        data: DatasetData,
        rendering: Rendering,
        worker_count: int,
        largest_batches: list[tuple[int, int]],
        dtype: torch.dtype,
        device: torch.device,
        uploader: Uploader,
    ) -> None:
        self.broken: dict[str, dict[str, str]] = {TRAINING: {}, VALIDATION: {}}
        self.tensor_shape = data.tensor_shape
        self._data, self._val_size = data, rendering.crop
        self._device, self._uploader = device, uploader
        tensor_type = torch.empty(0, dtype=dtype).numpy().dtype
        readers = (data.train.reader, data.val.reader)
        self._renderer = ItemRenderer(readers, rendering, data.tensor_shape, tensor_type)
        batch_bytes = max(
            count * self._renderer.batch(1, side).nbytes for count, side in largest_batches
        )
        self.engine: BatchSlots[int] = BatchSlots(
            functools.partial(ItemChunkRenderer, self._renderer),
            worker_count,
            batch_bytes,
            device,
            uploader,
            users_code="Your Dataset or augmentation" if rendering.augment else "Your Dataset",
            tensor_row=torch.empty(data.tensor_shape, dtype=dtype) if data.tensor_shape else None,
            frame=rendering.frame,
        )

    def train(self, share: Share, augmentation: Augmentation) -> Iterator[tuple[Tensor, Tensor]]:
        """Give this rank's batch of each step. An item is seeded by (seed, epoch, view)."""
        split = self._data.train

        def request(step: int) -> Request:
            numbers = split.indices[share.samples[step]].tolist()
            keys = hashes_at(share.seed, share.epoch, Draw.VIEW, share.views[step]).tolist()
            draws = augmentation.draw_at(share.seed, share.epoch, share.views[step])
            rows = zip(numbers, keys, (draws[:, 2] == 1).tolist(), strict=True)
            views = [ItemView(_TRAIN_READER, n, key, True, mirrored) for n, key, mirrored in rows]
            return Request(views, share.sizes[step])

        requests = map(request, range(len(share.sizes)))
        for step, (images, labels) in enumerate(self.engine.render(requests)):
            if augmentation.crop_padding:
                draws = augmentation.draw_at(share.seed, share.epoch, share.views[step])
                # The mirror is already done.
                largest = np.array([images.shape[1] - 1, images.shape[2] - 1, 0])
                shifts = draws.clip(-largest, largest)
                images = augmentation.apply(images, self._uploader.upload(torch.from_numpy(shifts)))
            yield images, self._classes(split, labels)

    def val(self, batches: Sequence[range]) -> Iterator[tuple[Tensor, Tensor]]:
        """Give these batches of validation. An item is seeded by (seed, item)."""
        return self._unchanged(self._data.val, _VAL_READER, batches)

    def test(self, batches: Sequence[range]) -> Iterator[tuple[Tensor, Tensor]]:
        """As `val`, for the test split, which is a part of the training `Dataset`."""
        return self._unchanged(self._data.test, _TRAIN_READER, batches)

    def _unchanged(
        self, split: DatasetSplit, place: int, batches: Sequence[SampleNumbers]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        views = (_fixed_views(split, place, batch) for batch in batches)
        for images, labels in self.engine.render(Request(v, self._val_size) for v in views):
            yield images, self._classes(split, labels)

    def readable(
        self, split: DatasetSplit, name: str, batches: Sequence[SampleNumbers]
    ) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Give each batch's samples, with their images as validation sees them."""
        place = _VAL_READER if name == VALIDATION else _TRAIN_READER
        for (images, _), batch in zip(self._unchanged(split, place, batches), batches, strict=True):
            yield np.asarray(batch), images

    def first_images(self, count: int) -> Tensor:
        """The first images, as validation would see them, loaded in this process."""
        split, place = self._data.train, _TRAIN_READER
        if not len(split):
            split, place = self._data.val, _VAL_READER
        views = _fixed_views(split, place, range(min(count, len(split))))
        images = self._renderer.batch(len(views), self._val_size)
        self._renderer.fill(images, views)
        return torch.from_numpy(images).to(self._device)

    def _classes(self, split: DatasetSplit, labels: dict[int, int]) -> Tensor:
        classes = split.class_numbers[list(labels.values())].astype(np.int64)
        return self._uploader.upload(torch.from_numpy(classes))

    def close(self) -> None:
        """End the workers."""
        self.engine.close()


def _fixed_views(split: DatasetSplit, place: int, samples: SampleNumbers) -> list[ItemView]:
    numbers = split.indices[np.asarray(samples)]
    keys = split.reader.fixed_keys(numbers)
    return [ItemView(place, *pair) for pair in zip(numbers.tolist(), keys, strict=True)]

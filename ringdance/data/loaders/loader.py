"""Images that are rendered one by one: all files, and images in memory that need it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.files.file_list import FileData, FileList, Location
from ringdance.data.images import ImageData, Split
from ringdance.data.loaders.slots import Request
from ringdance.data.order import Draw, Share, hashes_at, sample_integers
from ringdance.data.pixels.decoding import Pixels
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.splits import TEST, TRAINING, VALIDATION, SampleNumbers, targets_of
from ringdance.data.transforms.augment import Augmentation
from ringdance.data.uploads import Uploader
from ringdance.utils import UserError, printable

_MOST_STAND_INS = 200


class Engine(Protocol):
    """Renders batches of views: with worker processes, or with DALI."""

    description: str

    def render(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, Failures]]: ...

    def close(self) -> None: ...


class Loader:
    """Gives bytes (N x H x W x 3) and labels on the device.

    Workers are told which files to render, so none of them holds the list. `broken` has, for each
    split, the cause by file name. `left_out` numbers the broken samples of the latest `val` or
    `test`.
    """

    tensor_shape = None

    def __init__(
        self,
        data: ImageData | FileData,
        rendering: Rendering,
        engine: Engine,
        device: torch.device,
        uploader: Uploader | None = None,
    ) -> None:
        self.broken: dict[str, dict[str, str]] = {TRAINING: {}, VALIDATION: {}, TEST: {}}
        self.left_out: list[int] = []
        self.engine = engine
        self._data, self._device = data, device
        self._uploader = uploader or Uploader(device)
        self._renderer = Renderer(rendering)
        self._val_size = rendering.crop

    def train(self, share: Share, augmentation: Augmentation) -> Iterator[tuple[Tensor, Tensor]]:
        """A broken image's place is taken by another, chosen by (seed, epoch, sample)."""
        split = self._data.train

        def request(step: int) -> Request:
            keys = hashes_at(share.seed, share.epoch, Draw.VIEW, share.views[step]).tolist()
            draws = augmentation.draw_at(share.seed, share.epoch, share.views[step])
            views = _views(split, share.samples[step], keys, (draws[:, 2] == 1).tolist())
            return Request(views, share.sizes[step])

        asked, remembered = itertools.tee(map(request, range(len(share.sizes))))
        rendered = zip(self.engine.render(asked), remembered, strict=True)
        for step, ((images, failures), (views, _)) in enumerate(rendered):
            samples = share.samples[step].copy()
            for row, cause in failures.items():
                self.broken[TRAINING][str(views[row].source)] = cause
                samples[row] = self._stand_in(views[row], images[row])
            if augmentation.crop_padding:
                draws = augmentation.draw_at(share.seed, share.epoch, share.views[step])
                images = augmentation.apply(images, self._shifts(draws, *images.shape[1:3]))
            yield images, self._labels(split, samples)

    def val(self, batches: Sequence[range]) -> Iterator[tuple[Tensor, Tensor]]:
        """Broken images are left out."""
        return self._unchanged(self._data.val, VALIDATION, batches)

    def test(self, batches: Sequence[range]) -> Iterator[tuple[Tensor, Tensor]]:
        """As `val`, for the test split."""
        return self._unchanged(self._data.test, TEST, batches)

    def _unchanged(
        self, split: Split | FileList, name: str, batches: Sequence[range]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for samples, images in self.readable(split, name, batches):
            if len(samples):
                yield images, self._labels(split, samples)

    def readable(
        self, split: Split | FileList, name: str, batches: Sequence[SampleNumbers]
    ) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Give each batch's readable samples, with their images as validation sees them."""
        self.left_out = []
        requests = (Request(_views(split, batch), self._val_size) for batch in batches)
        for (images, failures), batch in zip(self.engine.render(requests), batches, strict=True):
            samples = np.array(batch)
            for row, cause in failures.items():
                self.broken[name][str(_sources(split)(batch[row]))] = cause
                self.left_out.append(batch[row])
            if failures:
                sound = np.delete(np.arange(len(batch)), list(failures))
                images, samples = images[self._upload(sound)], samples[sound]
            yield samples, images

    def first_images(self, count: int) -> Tensor:
        """The first sound images, as validation sees them, rendered in this process."""
        split = self._data.train if len(self._data.train) else self._data.val
        views = _views(split, range(min(len(split), count + _MOST_STAND_INS)))
        images = np.empty((count, *self._renderer.rendering.image_shape(self._val_size)), np.uint8)
        filled, failures = 0, {}
        for view in views:
            failures = self._renderer.render_all([view], images[filled:])
            filled += not failures
            if filled == count:
                break
        if not filled:
            raise _nothing_readable(views[-1], failures[0])
        return torch.from_numpy(images[:filled]).to(self._device)

    def _stand_in(self, broken: View, image: Tensor) -> int:
        split, pixels = self._data.train, np.empty(image.shape, np.uint8)
        picks = sample_integers(broken.key or 0, 0, Draw.STAND_IN, _MOST_STAND_INS, len(split))
        for sample in picks.tolist():
            view = broken._replace(source=_sources(split)(sample))
            failures = self._renderer.render_all([view], pixels[None])
            if not failures:
                image.copy_(self._upload(pixels))
                return sample
            self.broken[TRAINING][str(view.source)] = failures[0]
        raise _nothing_readable(view, failures[0])

    def _shifts(self, draws: NDArray[np.int64], height: int, width: int) -> Tensor:
        """In the pixels of images in memory, as without a loader. The mirror is already done."""
        scale = height / (self._data.decoded_size or height)
        largest = np.array([height - 1, width - 1, 0])
        shifts = np.rint(draws * scale).astype(np.int64).clip(-largest, largest)
        return self._upload(shifts)

    def _labels(self, split: Split | FileList, samples: NDArray[np.int64]) -> Tensor:
        labels = np.asarray(split.labels)[samples]
        return self._upload(targets_of(self._data, labels))

    def _upload(self, array: np.ndarray) -> Tensor:
        return self._uploader.upload(torch.from_numpy(array))

    def close(self) -> None:
        """End the engine's workers or threads."""
        self.engine.close()


def _sources(split: Split | FileList) -> Callable[[int], Location | Pixels]:
    return split.location if isinstance(split, FileList) else split.images.numpy().__getitem__


def _views(
    split: Split | FileList,
    samples: Iterable[int],
    keys: Iterable[int | None] = itertools.repeat(None),
    mirrored: Iterable[bool] = itertools.repeat(False),
) -> list[View]:
    return list(map(View, map(_sources(split), samples), keys, mirrored))


def _nothing_readable(view: View, cause: str) -> UserError:
    last = printable(f"{view.source}: {cause}")
    return UserError(
        f"No image that was tried is sound. The last is {last}.\n"
        "Check that the data is still there, and run `ringdance data check DATA`."
    )

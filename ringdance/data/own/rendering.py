"""Filling a batch with the items of a user's `Dataset`s. This is the work of a loader's workers."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringdance.data.own.items import ItemReader, check_kind
from ringdance.data.pixels.views import Chunk, Renderer, Rendering, View
from ringdance.data.seeding import keeping_random_state


class ItemView(NamedTuple):
    """The item `number` of the reader at `place`. `key` seeds all that is random about it."""

    place: int
    number: int
    key: int
    is_training: bool = False
    mirrored: bool = False


@dataclass(frozen=True)
class ItemRenderer:
    """Images of bytes are rendered as files are. Tensors of `tensor_shape` are only copied."""

    readers: Sequence[ItemReader]
    rendering: Rendering
    tensor_shape: tuple[int, ...] | None
    tensor_type: np.dtype[Any]

    def batch(self, count: int, size: int, memory: Any = None, offset: int = 0) -> NDArray[Any]:
        """Make an unfilled batch, in new memory or at `offset` of `memory`."""
        if self.tensor_shape:
            return np.ndarray((count, *self.tensor_shape), self.tensor_type, memory, offset)
        return np.ndarray((count, *self.rendering.image_shape(size)), np.uint8, memory, offset)

    def fill(self, batch: NDArray[Any], views: Sequence[ItemView]) -> dict[int, int]:
        """Fill each row of `batch` with its view. Returns the labels by row."""
        labels, renderer = {}, Renderer(self.rendering)
        with keeping_random_state():
            for row, view in enumerate(views):
                reader = self.readers[view.place]
                item = reader.read(view.number, view.key)
                check_kind(item, self.tensor_shape, view.number, reader.title)
                labels[row] = item.label
                if self.tensor_shape:
                    batch[row] = item.image
                else:
                    key = view.key if view.is_training else None
                    renderer.render(View(item.image, key, view.mirrored), batch[row])
        return labels


class ItemChunkRenderer:
    """Renders into the memory behind the descriptor `memory`, which the rank has mapped too."""

    def __init__(self, renderer: ItemRenderer, memory: int) -> None:
        self._renderer = renderer
        self._bytes = np.frombuffer(mmap.mmap(memory, 0), np.uint8)

    def __call__(self, chunk: Chunk) -> dict[int, int]:
        batch = self._renderer.batch(len(chunk.views), chunk.size, self._bytes, chunk.offset)
        return self._renderer.fill(batch, chunk.views)

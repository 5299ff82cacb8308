"""Reading the items of a user's `Dataset`, each with its own random numbers, and checking them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ringdance.data.order import Draw, hashes_at
from ringdance.data.pixels.conversion import ACCEPTED_IMAGES, as_pixels, describe_value
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.pixels.value_range import (
    PixelRange,
    measure,
    range_of_data_set,
    range_of_picture,
)
from ringdance.data.seeding import keeping_random_state, seed_generators
from ringdance.registry import plugins
from ringdance.utils import UserError, say

_ITEMS_WORTH_A_NOTICE = 5000
_MOST_COLOUR_CHANNELS = 4


class Item(NamedTuple):
    """`image` is RGB bytes (H x W x 3), or floats (C x H x W) that are a finished input."""

    image: NDArray[Any]
    label: int

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape of a finished input. None for bytes, which may have any size."""
        return None if self.image.dtype == np.uint8 else self.image.shape


@dataclass
class ItemReader:
    """Gives the checked items of `dataset`. `title` names it in errors.

    `class_count`, `known_labels` and `has_deep_images` are filled in as they become known.
    `decoding` has the range for PIL images of more than 8 bits.
    """

    dataset: Any
    title: str
    length: int
    seed: int
    exif_rotation: bool = True
    class_count: int | None = None
    known_labels: NDArray[np.int64] | None = None
    decoding: Decoding | None = None
    has_deep_images: bool = False

    def fixed_keys(self, indices: NDArray[np.int64], variant: int = 0) -> list[int]:
        """The keys of items outside training, which are the same in every epoch."""
        return hashes_at(self.seed, variant, Draw.FIXED_ITEM, indices).tolist()

    def read(self, index: int, key: int) -> Item:
        """Load one item. It seeds the global generators from `key`, and leaves them so."""
        image, label = self._pair(index, key)
        return Item(self._checked_image(index, image), self._checked_label(index, label))

    def read_fixed(self, indices: NDArray[np.int64], variant: int = 0) -> list[Item]:
        """Load some items as validation would, and leave the global generators as they were."""
        with keeping_random_state():
            return list(map(self.read, indices.tolist(), self.fixed_keys(indices, variant)))

    def measure_range(self, indices: NDArray[np.int64]) -> PixelRange | None:
        """Choose one range for the images of more than 8 bits: that of their usual bit depth.

        It is not narrowed to their values, since the user's transform may have set their contrast.
        """
        extents = []
        with keeping_random_state():
            for index, key in zip(indices.tolist(), self.fixed_keys(indices), strict=True):
                image, _ = self._pair(index, key)
                self._checked_image(index, image)  # It names the item if its file is damaged.
                extent = measure(np.atleast_3d(np.asarray(image))) if _is_deep(image) else None
                if extent:
                    extents.append(extent)
        if not extents:
            return None
        low, high = range_of_data_set(extents)
        return range_of_picture(extents[0]._replace(low=low, high=high, ceiling=None))

    def labels(self) -> NDArray[np.int64]:
        """All labels. If the `Dataset` does not list them, each item is loaded once."""
        if self.known_labels is None:
            if self.length >= _ITEMS_WORTH_A_NOTICE:
                say(
                    f"Loading all {self.length:,} items of {self.title} for their labels. "
                    "A list of the labels in its attribute `targets` would spare that."
                )
            with keeping_random_state():
                self.known_labels = np.fromiter(self._loaded_labels(), np.int64, self.length)
        return self.known_labels

    def check_range(self, index: int, label: int) -> None:
        """Raise `UserError` unless `label` is the number of a class."""
        if label < 0:
            raise UserError(
                f"Item {index} of {self.title} has the label {label}.\n"
                "Number the classes from 0, and leave out items that have no class."
            )
        if self.class_count is not None and label >= self.class_count:
            raise UserError(
                f"Item {index} of {self.title} has the label {label}, and the {self.class_count:,} "
                f"classes are numbered 0 to {self.class_count - 1}.\n"
                "Correct the label, or the classes: they come from the Dataset's attribute "
                "`classes`, from --num-classes, or from the run that is resumed."
            )

    def _loaded_labels(self) -> Iterator[int]:
        for index, key in enumerate(self.fixed_keys(np.arange(self.length))):
            yield self._checked_label(index, self._pair(index, key)[1])

    def _pair(self, index: int, key: int) -> tuple[Any, Any]:
        seed_generators(key)
        try:
            item = self.dataset[index]
        except Exception as error:
            raise self._failure(index, error) from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError(
                f"Item {index} of {self.title} is {describe_value(item)}, and not a pair.\n"
                "Let __getitem__ return (image, class number)."
            )
        return item[0], item[1]

    def _failure(self, index: int, error: Exception) -> UserError:
        return plugins.users_code_failed(f"Loading item {index} of {self.title}", error)

    def _checked_label(self, index: int, label: Any) -> int:
        number = label
        if (
            isinstance(label, np.generic | np.ndarray | torch.Tensor)
            and math.prod(label.shape) == 1
        ):
            number = label.item()
        if not isinstance(number, int):
            raise UserError(
                f"The label of item {index} of {self.title} is {describe_value(label)}.\n"
                "Return (image, class number), with one integer as the class number."
            )
        self.check_range(index, number)
        return int(number)

    def _checked_image(self, index: int, image: Any) -> NDArray[Any]:
        if isinstance(image, torch.Tensor) and image.is_floating_point():
            if image.dtype != torch.float64:
                image = image.float()  # numpy has no bfloat16.
            return self._checked_floats(index, image.numpy(force=True))
        if isinstance(image, np.ndarray) and image.dtype.kind == "f":
            return self._checked_floats(index, image)
        self.has_deep_images |= _is_deep(image)
        try:  # Pillow reads a file only now.
            if self.exif_rotation and isinstance(image, Image.Image) and "exif" in image.info:
                image = ImageOps.exif_transpose(image)
            pixels = as_pixels(image, self.decoding)
        except Exception as error:
            raise self._failure(index, error) from error
        if pixels is None:
            raise UserError(
                f"The image of item {index} of {self.title} is {describe_value(image)}.\n"
                f"Return {ACCEPTED_IMAGES}, or else a float tensor of C x H x W."
            )
        return pixels

    def _checked_floats(self, index: int, values: NDArray[Any]) -> NDArray[Any]:
        shape = values.shape
        has_channels_last = len(shape) == 3 and shape[2] <= _MOST_COLOUR_CHANNELS < min(shape[:2])
        if len(shape) != 3 or has_channels_last or not values.size:
            raise UserError(
                f"The image of item {index} of {self.title} has floats of shape {shape}.\n"
                "Give floats as C x H x W: permute(2, 0, 1) moves the channels first, and "
                "unsqueeze(0) gives a grey image its one channel."
            )
        return values


def _is_deep(image: object) -> bool:
    return isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))


def check_kind(item: Item, tensor_shape: tuple[int, ...] | None, index: int, title: str) -> None:
    """Raise `UserError` unless `item` is of the same kind as the first item."""
    if item.tensor_shape != tensor_shape:
        raise UserError(
            f"Item {index} of {title} is {describe_kind(item.tensor_shape)}, but the data's first "
            f"item is {describe_kind(tensor_shape)}.\nLet all training and validation items be "
            "images of bytes, or all be float tensors of one shape: those are never resized."
        )


def describe_kind(tensor_shape: tuple[int, ...] | None) -> str:
    """Say what kind of item has this `Item.tensor_shape`."""
    if tensor_shape is None:
        return "an image of bytes"
    return f"a float tensor of {' x '.join(map(str, tensor_shape))}"

"""A first look at a user's `Dataset`s, which loads a few items of each."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringdance.data.own.attributes import (
    chosen_indices,
    class_names,
    listed_labels,
    transforms_labels,
)
from ringdance.data.own.finding import find_datasets
from ringdance.data.own.items import Item, ItemReader, check_kind
from ringdance.data.pixels.value_range import PixelRange
from ringdance.data.readers.source import Source
from ringdance.registry import plugins
from ringdance.utils import UserError

_PROBES = 16
_RANGE_PROBES = 256


@dataclass(frozen=True)
class Survey:
    """What is known of one `Dataset`.

    `is_random` says that its items change with the seed. `is_repeatable` says that they do not
    change with anything else. `digest` is of its length, labels and subsets, and `brightness` is
    the mean size of the values that were loaded. `sides` has each loaded image's two sides.
    """

    reader: ItemReader
    probed_indices: NDArray[np.int64]
    classes: list[str] | None
    tensor_shape: tuple[int, ...] | None
    sides: list[tuple[int, ...]]
    is_random: bool
    is_repeatable: bool
    digest: str
    brightness: float
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Surveys:
    """The training and the validation `Dataset` of the data set `name`. One may be missing."""

    name: str
    train: Survey | None
    val: Survey | None

    @property
    def present(self) -> list[Survey]:
        """Those of the two that exist, the training `Dataset` first."""
        return [survey for survey in (self.train, self.val) if survey]

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape of all items, if they are float tensors."""
        return self.present[0].tensor_shape

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values that become black and white in PIL images of more than 8 bits."""
        decoding = self.present[0].reader.decoding
        return decoding.pixel_range if decoding else None


def survey_datasets(source: Source) -> Surveys:
    """Find the user's `Dataset`s, and check that their items can be trained on."""
    assert source.dataset
    surveys: list[Survey | None] = []
    datasets = find_datasets(source.dataset, source.path, source.seed)
    for role, dataset in zip(("training", "validation"), datasets, strict=True):
        if dataset is None:
            surveys.append(None)
            continue
        title = f"the {role} Dataset ({type(dataset).__name__})"
        length = _length(dataset, title)
        reader = ItemReader(dataset, title, length, source.seed, source.decoding.exif_rotation)
        earlier = surveys[0] if surveys else None
        reader.decoding = earlier.reader.decoding if earlier else source.decoding
        surveys.append(_survey(reader, earlier))
    return Surveys(source.dataset, *surveys)


def _length(dataset: Any, title: str) -> int:
    try:
        length = len(dataset)
    except Exception as error:
        raise plugins.users_code_failed(f"Taking the length of {title}", error) from error
    if not length:
        raise UserError(f"There is no item in {title}.\nCheck its path and its __len__.")
    return length


def _survey(reader: ItemReader, earlier: Survey | None) -> Survey:
    digest = hashlib.sha256(str(reader.length).encode())
    for chosen in chosen_indices(reader.dataset):
        digest.update(chosen.tobytes())
    indices = _spread(reader, _PROBES)
    items = reader.read_fixed(indices)
    notes = [] if earlier else _give_pixel_range(reader)
    if notes:
        items = reader.read_fixed(indices)
    tensor_shape = earlier.tensor_shape if earlier else items[0].tensor_shape
    for index, item in zip(indices, items, strict=True):
        check_kind(item, tensor_shape, index, reader.title)
    is_repeatable = _are_equal(items, reader.read_fixed(indices))
    is_random = not _are_equal(items, reader.read_fixed(indices, variant=1))

    classes, listed = class_names(reader.dataset), listed_labels(reader.dataset)
    labels = np.array([item.label for item in items])
    if listed is not None and np.array_equal(listed[indices], labels):
        reader.known_labels = labels = listed
    elif listed is not None and classes and transforms_labels(reader.dataset):
        classes = None
        notes.append(f"{reader.title} changes its labels, so its class names are not used")
    if not is_repeatable:
        notes.append(
            f"{reader.title} does not draw from the global generators of torch, numpy and Python "
            "alone, so the run will not repeat or resume exactly"
        )
    digest.update(labels.tobytes())
    return Survey(
        reader=reader,
        probed_indices=indices,
        classes=classes,
        tensor_shape=tensor_shape,
        sides=[item.image.shape[:2] for item in items],
        is_random=is_random,
        is_repeatable=is_repeatable,
        digest=digest.hexdigest(),
        brightness=float(np.mean([np.abs(item.image, dtype=np.float64).mean() for item in items])),
        notes=tuple(notes),
    )


def _spread(reader: ItemReader, count: int) -> NDArray[np.int64]:
    return np.linspace(0, reader.length - 1, min(count, reader.length)).astype(np.int64)


def _give_pixel_range(reader: ItemReader) -> list[str]:
    """Measure a range if the images need one, as for files. Returns a note if it has done so."""
    decoding = reader.decoding
    if not (reader.has_deep_images and decoding) or decoding.pixel_range or decoding.version < 2:
        return []
    pixel_range = reader.measure_range(_spread(reader, _RANGE_PROBES))
    if pixel_range is None:
        return []
    reader.decoding = replace(decoding, pixel_range=pixel_range)
    low, high = pixel_range
    return [
        f"{reader.title} has images of more than 8 bits: the range from {low:.12g} to {high:.12g} "
        "becomes black to white (--pixel-range LOW,HIGH sets another)"
    ]


def _are_equal(first: list[Item], second: list[Item]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.array_equal(one.image, other.image, equal_nan=True) for one, other in pairs)

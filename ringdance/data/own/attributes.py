"""What a `Dataset` says of itself without loading an item, also through torch's wrappers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ringdance.utils import UserError, printable, some_of

_LABEL_ATTRIBUTES = ("targets", "labels")


def class_names(dataset: Any) -> list[str] | None:
    """The names in the attribute `classes`. None if there are none."""
    names = getattr(dataset, "classes", None)
    if isinstance(names, np.ndarray | torch.Tensor):
        names = names.tolist()
    if isinstance(names, list | tuple | range) and len(names):
        return _distinct([_as_text(name) for name in names])
    if isinstance(dataset, Subset):
        return class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return _common_names(dataset)
    return None


def _as_text(name: object) -> str:
    # torchvision's ImageNet has a tuple of synonyms for each class.
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def _distinct(names: list[str]) -> list[str]:
    """Classes are matched by name, so namesakes get their numbers added."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _common_names(dataset: ConcatDataset[Any]) -> list[str] | None:
    named = [names for names in map(class_names, dataset.datasets) if names]
    for names in named[1:]:
        if names != named[0]:
            both = printable(f"{some_of(named[0], 12)}; and {some_of(names, 12)}")
            raise UserError(
                f"The parts of a ConcatDataset have different classes ({both}), so one label "
                "would mean several.\nGive all parts the same classes, in the same order."
            )
    return named[0] if named else None


def listed_labels(dataset: Any) -> NDArray[np.int64] | None:
    """One label for each item, if the `Dataset` lists them. They may differ from the items'."""
    for name in _LABEL_ATTRIBUTES:
        labels = _as_labels(getattr(dataset, name, None), len(dataset))
        if labels is not None:
            return labels
    if isinstance(dataset, TensorDataset):
        return _as_labels(dataset.tensors[-1], len(dataset))
    if isinstance(dataset, Subset):
        labels = listed_labels(dataset.dataset)
        return None if labels is None else labels[_indices(dataset)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for labels in map(listed_labels, dataset.datasets) if labels is not None]
        if len(parts) == len(dataset.datasets):
            return np.concatenate(parts)
    return None


def _as_labels(values: Any, length: int) -> NDArray[np.int64] | None:
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    try:
        labels = np.asarray(values)
    except ValueError:  # Rows of different lengths, so the attribute is something else.
        return None
    if labels.dtype.kind in "iub" and labels.shape in ((length,), (length, 1)):
        return labels.astype(np.int64).reshape(length)
    return None


def transforms_labels(dataset: Any) -> bool:
    """Whether `dataset` has torchvision's `target_transform`, which may merge or move classes."""
    if isinstance(dataset, Subset):
        return transforms_labels(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return any(map(transforms_labels, dataset.datasets))
    return getattr(dataset, "target_transform", None) is not None


def chosen_indices(dataset: Any) -> Iterator[NDArray[np.int64]]:
    """The indices of each `Subset` within `dataset`, such as those that `random_split` drew."""
    if isinstance(dataset, Subset):
        yield _indices(dataset)
        yield from chosen_indices(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from chosen_indices(part)


def _indices(subset: Subset[Any]) -> NDArray[np.int64]:
    indices = np.asarray(subset.indices, np.int64)
    length = len(subset.dataset)  # type: ignore[arg-type]
    outside = indices[(indices >= length) | (indices < -length)]
    if len(outside):
        raise UserError(
            f"A Subset has the index {outside[0]}, and its Dataset has {length:,} items.\n"
            "Correct the Subset's indices."
        )
    return indices

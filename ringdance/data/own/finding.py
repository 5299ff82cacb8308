"""From the name of a user's data set to its training and validation `Dataset`s."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ringdance import registry
from ringdance.data.pixels.conversion import describe_value
from ringdance.data.readers.source import BUILT_IN
from ringdance.data.seeding import keeping_random_state, seed_generators
from ringdance.registry import plugins
from ringdance.registry.table import is_users_name
from ringdance.utils import UserError, did_you_mean, printable


def find_datasets(name: str, path: Path | None, seed: int) -> tuple[Any, Any]:
    """Return the training and the validation `Dataset`. One of the two may be None.

    A function or class is called with `path`, if there is one. The generators are seeded for it,
    so that a `random_split` in it is the same on every rank and after a resume.
    """
    part = _registered(name)
    if path and not _is_factory(part):
        raise UserError(
            f"The data set {name} is already made, so DATA ({printable(str(path))}) would have no "
            "effect.\nLeave out DATA, or name a function that makes a Dataset of it."
        )
    with keeping_random_state():
        seed_generators(seed)
        train, val = _as_pair(part, name, path)
    if train is None and val is None:
        raise UserError(
            f"The data set {name} gives None.\nLet it return a Dataset, or a pair (train, val)."
        )
    return train, val


def _registered(name: str) -> Any:
    if name in registry.DATASETS or is_users_name(name):
        return registry.DATASETS.get(name)
    known = [*BUILT_IN, *registry.DATASETS.names()]
    raise UserError(
        f"There is no data set {printable(name)}.{did_you_mean(name, known)}\n"
        f"--dataset takes {', '.join(known)} or module:name. Name a folder as DATA instead. If a "
        "module of yours registers the data set, add --plugin MODULE."
    )


def _as_pair(part: Any, name: str, path: Path | None) -> tuple[Any, Any]:
    if _is_factory(part):
        part = _call(part, name, path)
    if not _is_pair(part):
        return _checked(part, name), None
    # Either may be a function or a pair in its turn, as in ringdance.train(make_datasets).
    train, val = _as_pair(part[0], name, path)
    if part[1] is not None:
        first, second = _as_pair(part[1], name, path)
        val = first if second is None else second
    return train, val


def _is_factory(part: Any) -> bool:
    return inspect.isclass(part) or (callable(part) and not hasattr(part, "__getitem__"))


def _is_pair(part: Any) -> bool:
    """A list of items is a data set too, and may happen to have two."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        return False
    return isinstance(part, tuple) or not isinstance(part[0], tuple)


def _call(factory: Any, name: str, path: Path | None) -> Any:
    arguments = [str(path)] if path else []
    try:
        inspect.signature(factory).bind(*arguments)
    except TypeError as error:
        given = "DATA as its one argument" if path else "no argument, since no DATA is given"
        raise UserError(
            f"The data set {name} cannot be called with {given}: {error}.\n"
            "Give DATA if it takes a path and only then, and give further arguments defaults."
        ) from error
    try:
        return factory(*arguments)
    except Exception as error:
        raise plugins.users_code_failed(f"Making the data set {name}", error) from error


def _checked(dataset: Any, name: str) -> Any:
    if isinstance(dataset, DataLoader):
        raise UserError(
            f"The data set {name} is a DataLoader, and ringdance makes the batches itself.\n"
            "Give its Dataset, which is loader.dataset. batch_size= and workers= set the rest."
        )
    if isinstance(dataset, IterableDataset):
        raise UserError(
            f"The data set {name} is an IterableDataset, whose items cannot be shared among ranks "
            "or resumed exactly.\nGive a map-style Dataset, which has __len__ and __getitem__."
        )
    if isinstance(dataset, np.ndarray | torch.Tensor):
        raise UserError(
            f"The data set {name} is {describe_value(dataset)}, and no Dataset.\n"
            "Give torch.utils.data.TensorDataset(images, labels)."
        )
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_dataset = is_indexed and not isinstance(dataset, str | bytes | Mapping)
    if dataset is not None and not is_dataset:
        raise UserError(
            f"The data set {name} is {describe_value(dataset)}, and no Dataset with __len__ and "
            "__getitem__.\nGive a Dataset, a pair (train, val), or a function that returns either."
        )
    return dataset

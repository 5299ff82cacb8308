"""The embeddings of pictures, from a run or a published backbone."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ringdance.config.settings import Overrides, flag
from ringdance.features.embedding import Embedder
from ringdance.inference.backbones import is_backbone, load_backbone
from ringdance.inference.listed import Pictures
from ringdance.inference.passes import Outputs, PathLike, find_device, outputs_of, picture_paths
from ringdance.inference.trained import Trained, load_trained, with_normalisation
from ringdance.utils import UserError


class Embedding(NamedTuple):
    """A picture's `vector`. An unreadable file has none, but a `problem`."""

    path: str
    vector: NDArray[np.float32] | None
    problem: str | None = None


def embed(
    source: PathLike,
    pictures: PathLike | Iterable[PathLike],
    device: str = "auto",
    *,
    normalise: bool = True,
    model: Any = None,
    plugin: str | Iterable[str] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | str | None = None,
    resize_mode: str | None = None,
) -> Iterator[Embedding]:
    """Embed files, or all images in folders and zips. An embedding is the classifier's input.

    Args:
        source: A run's folder, a checkpoint, `"hf:OWNER/NAME"`, or a file or folder of weights.
        pictures: Files, folders and zips.
        device: auto, cpu, cuda or cuda:N.
        normalise: Give each vector the length 1, so that a dot product is a cosine.
        model: The network, if it is your own or the weights do not name it.
        plugin: Modules to import, which have or register that network.
        mean: With `std`, how inputs are normalised, where the source does not say.
        std: See `mean`.
        image_size: The size of the input of a backbone that is no run, in place of its own.
        resize_mode: crop, squash or pad, for a backbone that is no run.

    Raises:
        UserError: At once, for a mistake in the arguments.
    """
    paths = picture_paths(pictures, "embed")
    plugins = [plugin] if isinstance(plugin, str) else list(plugin)
    steps = {"mean": mean, "std": std, "image_size": image_size, "resize_mode": resize_mode}
    trained = load_for_embedding(os.fspath(source), model, plugins, steps)
    listed = Pictures(paths, trained.preprocessing.reading_version)
    return embeddings(trained, listed, find_device(device), normalise)


def load_for_embedding(
    source: str, model: Any, plugins: Sequence[str], preprocessing: Overrides
) -> Trained:
    """Load a network without its classifier. `preprocessing` has None for what is not given."""
    typed = {name: value for name, value in preprocessing.items() if value is not None}
    if is_backbone(source):
        return load_backbone(source, model, plugins, typed)
    mean, std = typed.pop("mean", None), typed.pop("std", None)
    if typed:
        raise UserError(
            f"{flag(min(typed))} is for a published backbone, and a run's pictures are prepared as "
            "its validation did.\nLeave it out."
        )
    trained = load_trained(Path(source).expanduser(), model, plugins, classifier="unused")
    return with_normalisation(trained, mean, std)


def embeddings(
    trained: Trained,
    pictures: Pictures,
    device: torch.device,
    normalise: bool = True,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[Embedding]:
    """Embed `pictures`. By default in the run's validation batch, so that it rounds as that did."""
    embedder = Embedder(trained.model, trained.classifier, trained.settings.arch, normalise)
    batch_size = batch_size or trained.settings.val_batch_size
    return _rows(outputs_of(embedder, trained, pictures, device, batch_size, workers))


def _rows(batches: Iterable[Outputs]) -> Iterator[Embedding]:
    for paths, values, failures in batches:
        for row, (path, vector) in enumerate(zip(paths, values.float().cpu().numpy(), strict=True)):
            if row in failures:
                yield Embedding(path, None, failures[row])
            elif not np.isfinite(vector).all():
                yield Embedding(path, None, "the network's output for it is not finite")
            else:
                yield Embedding(path, vector)

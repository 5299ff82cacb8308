"""Labelling pictures with a trained model, a batch at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ringdance import models
from ringdance.config.settings import Invocation
from ringdance.inference.pictures import Pictures, input_batches
from ringdance.inference.trained import Trained, load_trained, with_normalisation
from ringdance.kernels.layers import use_kernels
from ringdance.runtime import cpu
from ringdance.runtime.device import device_for_tool
from ringdance.runtime.precision import at_least_float32, autocast, wants_kernels
from ringdance.training.converting.conversions import kernel_difference, warn_of_plain_layers
from ringdance.training.input import default_workers
from ringdance.utils import UserError

PathLike = str | os.PathLike[str]
_MOST_LOGITS = 2**25


class Prediction(NamedTuple):
    """The best classes with their probabilities. An unreadable file has none, but a `problem`."""

    path: str
    labels: tuple[str, ...]
    confidences: tuple[float, ...]
    problem: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def confidence(self) -> float | None:
        return self.confidences[0] if self.confidences else None


def predict(
    run: PathLike,
    pictures: PathLike | Iterable[PathLike],
    top_k: int = 1,
    device: str = "auto",
    *,
    model: Any = None,
    plugin: str | Iterable[str] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Iterator[Prediction]:
    """Label files, or all images in folders, with a run's best model or with a checkpoint.

    Args:
        run: A run's folder, or a checkpoint.
        pictures: Files and folders.
        top_k: How many classes each prediction has.
        device: auto, cpu, cuda or cuda:N.
        model: The run's network, if it is your own: a module, a factory or `"module:factory"`.
            The module itself stays as it is.
        plugin: Modules to import, which have or register the run's network.
        mean: With `std`, how your own transform normalised, if the run trained on float tensors.
        std: See `mean`.

    Raises:
        UserError: At once, for a mistake in the arguments.
    """
    listed = Pictures(_paths(pictures))
    trained = load_trained(Path(run), model, [plugin] if isinstance(plugin, str) else plugin)
    return label(with_normalisation(trained, mean, std), listed, top_k, find_device(device))


def _paths(pictures: Any) -> Iterator[PathLike]:
    is_single = isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable)
    for picture in [pictures] if is_single else pictures:
        if not isinstance(picture, str | os.PathLike):
            raise UserError(
                f"predict takes the paths of image files, and got a {type(picture).__name__}.\n"
                "Name files or folders. To score a Dataset, use ringdance.evaluate."
            )
        yield picture


def find_device(wanted: str) -> torch.device:
    """Return the device of that name, or raise a `UserError`."""
    kind, _, number = wanted.partition(":")
    if wanted not in ("auto", "cpu", "cuda") and not (kind == "cuda" and number.isdecimal()):
        raise UserError(f"There is no device {wanted}.\nUse auto, cpu, cuda or cuda:N.")
    return device_for_tool(wanted)


def label(
    trained: Trained,
    pictures: Pictures,
    top_k: int,
    device: torch.device,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[Prediction]:
    """Label `pictures`. By default in the run's validation batch, so that it rounds as that did."""
    if top_k < 1:
        raise UserError(f"top_k is {top_k}.\nAsk for one class or more.")
    trained.preprocessing.require_for_images()
    models.use_channels_last(trained.model.to(device))
    fitting = max(1, min(trained.settings.val_batch_size, _MOST_LOGITS // len(trained.classes)))
    batch_size = batch_size or fitting
    if wants_kernels(trained.settings.model_copy(update={"compile": False}), Invocation(), device):
        size, images = trained.preprocessing.image_size, min(batch_size, len(pictures))
        difference = kernel_difference(trained.model, size, images, training=False)
        if difference:
            warn_of_plain_layers(trained.settings.arch, difference)
        else:
            use_kernels(trained.model)
    if workers is None:
        workers = min(default_workers(cpu.usable_cpus(), device), len(pictures) // batch_size)
    return _labelled(
        trained, pictures, min(top_k, len(trained.classes)), device, batch_size, workers
    )


def _labelled(
    trained: Trained,
    pictures: Pictures,
    top_k: int,
    device: torch.device,
    batch_size: int,
    workers: int,
) -> Iterator[Prediction]:
    for paths, inputs, failures in input_batches(trained, pictures, batch_size, workers, device):
        with torch.no_grad(), autocast(trained.settings.precision, device):
            logits = at_least_float32(trained.model(inputs))
        best = best_classes(logits, top_k)
        rows = zip(paths, best.tolist(), logits.softmax(1).gather(1, best).tolist(), strict=True)
        for row, (path, indices, confidences) in enumerate(rows):
            if row in failures:
                yield Prediction(path, (), (), failures[row])
            else:
                yield Prediction(path, tuple(trained.classes[i] for i in indices), (*confidences,))


def best_classes(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Return each row's best classes. A tie for the first goes to the lowest, as in validation."""
    first = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, first, -torch.inf).topk(count - 1).indices
    return torch.cat([first, others], dim=1)

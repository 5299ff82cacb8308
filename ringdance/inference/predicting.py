"""Labelling pictures with a trained model, a batch at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ringdance.config.settings import Invocation
from ringdance.inference.pictures import Pictures, input_batches
from ringdance.inference.trained import Trained, load_trained
from ringdance.kernels.layers import use_kernels
from ringdance.runtime import cpu
from ringdance.runtime.device import device_for_tool
from ringdance.runtime.precision import at_least_float32, autocast, wants_kernels
from ringdance.training.conversions import kernel_difference, warn_of_plain_layers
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
    run: PathLike, pictures: PathLike | Iterable[PathLike], top_k: int = 1, device: str = "auto"
) -> Iterator[Prediction]:
    """Label files, or all images in folders, with a run's best model or with a checkpoint.

    A mistake in the arguments raises `UserError` at once.
    """
    listed = Pictures([pictures] if isinstance(pictures, str | os.PathLike) else pictures)
    return label(load_trained(Path(run)), listed, top_k, find_device(device))


def find_device(wanted: str) -> torch.device:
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
    """By default in the run's validation batch and precision, so that it rounds as that did."""
    if top_k < 1:
        raise UserError(f"top_k is {top_k}.\nAsk for one class or more.")
    trained.preprocessing.require_for_images()
    trained.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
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
    """As `topk`, but a tie for the first place goes to the lowest class, as in validation."""
    first = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, first, -torch.inf).topk(count - 1).indices
    return torch.cat([first, others], dim=1)

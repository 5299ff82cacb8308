"""Labelling pictures with a trained model, a batch at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ringdance import models
from ringdance.config.settings import Invocation
from ringdance.inference.answers import Prediction, above_thresholds, best_classes, likeliest
from ringdance.inference.listed import Pictures
from ringdance.inference.pictures import input_batches
from ringdance.inference.trained import Trained, load_trained, with_normalisation, with_threshold
from ringdance.kernels.layers import use_kernels
from ringdance.runtime import cpu
from ringdance.runtime.device import device_for_tool
from ringdance.runtime.precision import at_least_float32, autocast, wants_kernels
from ringdance.training.converting.conversions import kernel_difference, warn_of_plain_layers
from ringdance.training.input import default_workers
from ringdance.utils import UserError

__all__ = ["Prediction", "best_classes", "find_device", "label", "predict"]

PathLike = str | os.PathLike[str]
_MOST_LOGITS = 2**25


def predict(
    run: PathLike,
    pictures: PathLike | Iterable[PathLike],
    top_k: int | None = None,
    device: str = "auto",
    *,
    model: Any = None,
    plugin: str | Iterable[str] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    threshold: float | None = None,
    calibrate: bool = False,
    data: PathLike | None = None,
) -> Iterator[Prediction]:
    """Label files, or all images in folders and zips, with a run's best model or a checkpoint.

    A multi-label model gives every class that reaches its threshold, which may be none. The files
    in the folders that are not read as images are counted in a warning.

    Args:
        run: A run's folder, or a checkpoint.
        pictures: Files, folders and zips.
        top_k: How many classes each prediction has, by default one. For a multi-label model, the
            most that it may have.
        device: auto, cpu, cuda or cuda:N.
        model: The run's network, if it is your own: a module, a factory or `"module:factory"`.
            The module itself stays as it is.
        plugin: Modules to import, which have or register the run's network.
        mean: With `std`, how your own transform normalised, if the run trained on float tensors.
        std: See `mean`.
        threshold: One probability for all classes of a multi-label model, in place of their own.
        calibrate: Give confidences that are calibrated on the run's validation images.
        data: The run's data, if it has moved since. Only `calibrate` reads it.

    Raises:
        UserError: At once, for a mistake in the arguments.
    """
    paths = list(_paths(pictures))
    if data and not calibrate:
        raise UserError("data= has no effect without calibrate=True.\nAdd that, or leave it out.")
    plugins = [plugin] if isinstance(plugin, str) else list(plugin)
    trained = with_normalisation(load_trained(Path(run), model, plugins), mean, std)
    if calibrate:
        # Not at the top: these load the whole trainer, which plain predictions do not need.
        from ringdance.inference.calibration import calibrated
        from ringdance.inference.validating import Validation

        moved = Path(data) if data else None
        trained = calibrated(trained, Validation(Path(run), model, plugins, moved, device))
    trained = with_threshold(trained, threshold)
    listed = Pictures(paths, trained.preprocessing.reading_version)
    return label(trained, listed, top_k, find_device(device))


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
    top_k: int | None,
    device: torch.device,
    batch_size: int | None = None,
    workers: int | None = None,
) -> Iterator[Prediction]:
    """Label `pictures`. By default in the run's validation batch, so that it rounds as that did."""
    if top_k is not None and top_k < 1:
        raise UserError(f"top_k is {top_k}.\nAsk for one class or more.")
    trained.preprocessing.require_for_images()
    models.use_channels_last(trained.model.to(device))
    fitting = max(1, min(trained.settings.val_batch_size, _MOST_LOGITS // len(trained.classes)))
    batch_size = batch_size or fitting
    if wants_kernels(trained.settings.model_copy(update={"compile": False}), Invocation(), device):
        shape, images = trained.preprocessing.input_shape, min(batch_size, len(pictures))
        difference = kernel_difference(trained.model, shape, images, training=False)
        if difference:
            warn_of_plain_layers(trained.settings.arch, difference)
        else:
            use_kernels(trained.model)
    if workers is None:
        workers = min(default_workers(cpu.usable_cpus(), device), len(pictures) // batch_size)
    pictures.warn_of_misfits(trained.preprocessing.decoding(trained.settings.max_pixels))
    return _labelled(trained, pictures, top_k, device, batch_size, workers)


def _labelled(
    trained: Trained,
    pictures: Pictures,
    top_k: int | None,
    device: torch.device,
    batch_size: int,
    workers: int,
) -> Iterator[Prediction]:
    for paths, inputs, failures in input_batches(trained, pictures, batch_size, workers, device):
        with torch.no_grad(), autocast(trained.settings.precision, device):
            logits = at_least_float32(trained.model(inputs))
        if trained.calibration:
            logits = trained.calibration.applied(logits)
        if trained.thresholds is None:
            found = likeliest(paths, logits, trained.classes, top_k or 1)
        else:
            found = above_thresholds(paths, logits, trained.classes, trained.thresholds, top_k)
        for row, prediction in enumerate(found):
            if row in failures:
                yield Prediction(prediction.path, (), (), failures[row])
            else:
                yield prediction

"""Labelling pictures with a trained model, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringdance.data.pixels.views import Failures
from ringdance.features.embedding import Embedder
from ringdance.inference.answers import (
    Prediction,
    above_thresholds,
    best_classes,
    likeliest,
    predictions_of,
)
from ringdance.inference.listed import Pictures
from ringdance.inference.passes import Outputs, PathLike, find_device, outputs_of, picture_paths
from ringdance.inference.trained import Trained, load_trained, with_normalisation, with_threshold
from ringdance.runtime.precision import autocast
from ringdance.utils import UserError

__all__ = ["Prediction", "best_classes", "find_device", "label", "predict"]

_PICTURES_PER_READING = 2048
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
    paths = picture_paths(pictures, "predict")
    if data and not calibrate:
        raise UserError("data= has no effect without calibrate=True.\nAdd that, or leave it out.")
    plugins = [plugin] if isinstance(plugin, str) else list(plugin)
    trained = with_normalisation(load_trained(Path(run), model, plugins, "streamed"), mean, std)
    if calibrate:
        # Not at the top: these load the whole trainer, which plain predictions do not need.
        from ringdance.inference.calibration import calibrated
        from ringdance.inference.validating import Validation

        moved = Path(data) if data else None
        trained = calibrated(trained, Validation(Path(run), model, plugins, moved, device))
    trained = with_threshold(trained, threshold)
    listed = Pictures(paths, trained.preprocessing.reading_version)
    return label(trained, listed, top_k, find_device(device))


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
    settings, count = trained.settings, min(top_k or 1, len(trained.classes))
    if trained.large_classifier:
        features = Embedder(trained.model, trained.classifier, settings.arch, normalise=False)
        batch_size = batch_size or settings.val_batch_size
        batches = outputs_of(features, trained, pictures, device, batch_size, workers)
        return _by_large_classifier(trained, _joined(batches), count)
    fitting = max(1, min(settings.val_batch_size, _MOST_LOGITS // len(trained.classes)))
    batches = outputs_of(trained.model, trained, pictures, device, batch_size or fitting, workers)
    return _by_logits(trained, batches, top_k)


def _by_logits(
    trained: Trained, batches: Iterable[Outputs], top_k: int | None
) -> Iterator[Prediction]:
    for paths, logits, failures in batches:
        if trained.calibration:
            logits = trained.calibration.applied(logits)
        if trained.thresholds is None:
            found = likeliest(paths, logits, trained.classes, top_k or 1)
        else:
            found = above_thresholds(paths, logits, trained.classes, trained.thresholds, top_k)
        yield from _with_failures(found, failures)


def _by_large_classifier(
    trained: Trained, batches: Iterable[Outputs], count: int
) -> Iterator[Prediction]:
    assert trained.large_classifier
    factor = trained.calibration.scales[0] if trained.calibration else 1.0
    for paths, features, failures in batches:
        with autocast(trained.settings.precision, features.device):
            best, shares = trained.large_classifier.best(features, count, factor)
        yield from _with_failures(predictions_of(paths, best, shares, trained.classes), failures)


def _joined(batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """Fewer and larger batches, since the classifier is read once for each."""
    paths: list[str] = []
    values: list[Tensor] = []
    failures: Failures = {}
    for batch in batches:
        failures |= {len(paths) + row: cause for row, cause in batch.failures.items()}
        paths += batch.paths
        values.append(batch.values)
        if len(paths) >= _PICTURES_PER_READING:
            yield Outputs(paths, torch.cat(values), failures)
            paths, values, failures = [], [], {}
    if paths:
        yield Outputs(paths, torch.cat(values), failures)


def _with_failures(found: Iterable[Prediction], failures: Failures) -> Iterator[Prediction]:
    for row, prediction in enumerate(found):
        yield Prediction(prediction.path, (), (), failures[row]) if row in failures else prediction

"""Confidences that match how often a model is right on its validation images."""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, FiniteFloat, PositiveFloat, ValidationError
from torch import Tensor

from ringdance.data.host_limits import require_memory
from ringdance.disk import limits
from ringdance.disk.reading import read_file
from ringdance.features.regression import Examples, LogisticRegression
from ringdance.inference.trained import Calibration, Trained, checkpoint_of
from ringdance.inference.validating import Validation
from ringdance.objectives.temperature import best_temperature
from ringdance.training.stored_run import validation_logits
from ringdance.utils import UserError, atomic_write, printable, say, warn

_LEAST_IMAGES = 50
_LEAST_SCALE = 1e-3  # A negative one would turn the answers round.


class _Stored(BaseModel):
    """The file beside a checkpoint. `checkpoint` is the SHA-256 of the one that it is for."""

    format_version: Literal[1]
    checkpoint: str
    scales: list[PositiveFloat]
    shifts: list[FiniteFloat]


def calibrated(trained: Trained, validation: Validation) -> Trained:
    """Calibrate the model's confidences. Its answers stay the same.

    The first call validates the model, and keeps the result beside the checkpoint. Later ones
    need no data.
    """
    checkpoint = checkpoint_of(validation.run)
    path = checkpoint.with_name(f"{checkpoint.name}.calibration.json")
    with checkpoint.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    count = 1 if trained.thresholds is None else len(trained.classes)
    stored = _read(path, digest, count)
    if stored is None:
        scales, shifts = _fit(validation)
        stored = _Stored(format_version=1, checkpoint=digest, scales=scales, shifts=shifts)
        _write(path, stored)
    calibration = Calibration(tuple(stored.scales), tuple(stored.shifts))
    thresholds = trained.thresholds
    if thresholds is not None:
        cuts = torch.tensor(thresholds, dtype=torch.float64).logit()
        thresholds = tuple(calibration.applied(cuts).sigmoid().tolist())
    return replace(trained, calibration=calibration, thresholds=thresholds)


def _read(path: Path, digest: str, count: int) -> _Stored | None:
    """None if the file is missing, damaged or of another model, since it can be made again."""
    try:
        stored = _Stored.model_validate_json(read_file(path, limits.SUMMARY_FILE))
    except (OSError, UserError, ValidationError):
        return None
    fits = stored.checkpoint == digest and len(stored.scales) == len(stored.shifts) == count
    return stored if fits else None


def _write(path: Path, stored: _Stored) -> None:
    try:
        with atomic_write(path) as file:
            file.write(f"{stored.model_dump_json(indent=2)}\n".encode())
    except OSError as error:
        warn(printable(f"{path} cannot be written ({error.strerror}), so each call validates."))


def _fit(validation: Validation) -> tuple[list[float], list[float]]:
    with validation.opened("Calibrating") as trainer:
        data = trainer.batches.data
        remedy = "Leave out --calibrate, or name fewer images with --data."
        require_memory(24 * len(data.val) * len(data.classes), "Calibrating", remedy)
        say(f"calibrating on {len(data.val):,} validation images", sys.stderr)
        pairs = [(logits.cpu(), batch.labels.cpu()) for batch, logits in validation_logits(trainer)]
        trainer.check_broken_images()
    logits, targets = map(torch.cat, zip(*pairs, strict=True))
    if len(logits) < _LEAST_IMAGES:
        warn(f"{len(logits)} validation images are too few for confidences that you can trust.")
    if targets.ndim == 1:
        return [1 / best_temperature(logits, targets)[0]], [0.0]
    fitted = list(map(_platt_scaling, logits.T.double(), targets.T.double()))
    return [scale for scale, _ in fitted], [shift for _, shift in fitted]


def _platt_scaling(logits: Tensor, present: Tensor) -> tuple[float, float]:
    """The scale and the shift of one class's logits (N). They also undo --class-balance."""
    positives, negatives = present.sum(), (1 - present).sum()
    if not (positives and negatives):
        return 1.0, 0.0
    # Platt's targets, which keep a class without mistakes from getting an infinite scale.
    targets = torch.where(present == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    examples = Examples(logits[:, None], targets[:, None], torch.ones_like(targets)[:, None])
    weight, bias = LogisticRegression(examples, 1).fit(1e-6)
    if weight.item() < _LEAST_SCALE:  # The model knows nothing of this class.
        return _LEAST_SCALE, (targets.mean().logit() - _LEAST_SCALE * logits.mean()).item()
    return weight.item(), bias.item()

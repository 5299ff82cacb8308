"""A checkpoint as one plain network, with all that is needed to use it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.settings import Settings, pick
from ringdance.data.transforms.augment import Preprocessing
from ringdance.runs.checkpoint_file import DamagedCheckpoint, best_part
from ringdance.runs.earlier_norms import report_lost_activations
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import StoredHead
from ringdance.runs.initial_weights import model_errors
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runtime.precision import weight_type
from ringdance.utils import UserError


@dataclass(frozen=True)
class Trained:
    """`decoded_size` is the side at which the run held small images, before it resized them."""

    model: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    settings: Settings
    decoded_size: int | None
    origin: str


def checkpoint_of(source: Path) -> Path:
    """Of a run, its best model, or before the first validation its latest."""
    if not source.exists():
        raise UserError(f"{source} does not exist.\nName a run's folder, or a checkpoint in it.")
    if not source.is_dir():
        return source
    run = RunFolder(source)
    if files := [file for file in (run.best, *run.resumable_files) if file.is_file()]:
        return files[0]
    raise UserError(f"{source} holds no checkpoint.\n`ringdance runs` lists the runs.")


def load_trained(source: Path) -> Trained:
    """On the CPU, in evaluation mode. A sharded classifier comes whole."""
    file = checkpoint_of(source)
    try:
        opened = open_checkpoint(file)
    except DamagedCheckpoint as damage:
        raise UserError(f"{damage}.\nName another of the run's .pt files.") from damage
    with contextlib.closing(opened.head_files):
        return _trained(opened)


def _trained(opened: OpenCheckpoint) -> Trained:
    file, checkpoint = opened.path, opened.content
    settings = Settings(**check_layer(pick(checkpoint["settings"], Settings), str(file)))
    classes, steps = (
        checkpoint["classes"],
        Preprocessing.from_description(checkpoint["preprocessing"]),
    )
    with model_errors():
        model = models.create_model(
            settings.arch, len(classes), settings.stem, image_size=settings.image_size
        )
    model.to(weight_type(settings.precision)).eval().requires_grad_(False)
    try:
        models.load_weights(model, checkpoint["model"] | _large_head(model, opened))
    except ValueError as error:
        raise UserError(
            f"The weights in {file} do not fit {settings.arch}: {error}.\n"
            "Name an unchanged checkpoint."
        ) from error
    report_lost_activations(model, checkpoint, will_train=False)
    origin = f"{file} at step {checkpoint['progress']['step']}"
    return Trained(model, classes, steps, settings, checkpoint.get("decoded_size"), origin)


def _large_head(model: nn.Module, opened: OpenCheckpoint) -> dict[str, torch.Tensor]:
    """Fills the model's own tensors piece by piece, so that they are never held twice."""
    entries = best_part(opened.content).get("head_files", [])
    stored = StoredHead({}, entries, opened.path.parent, opened.head_files)
    for entry in entries:
        key, rows = tuple(entry["key"]), range(*entry["rows"])
        model.get_parameter(key[1])[rows.start : rows.stop] = stored.rows(key, rows)
    return {key[1]: model.get_parameter(key[1]) for key in stored.keys}

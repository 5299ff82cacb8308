"""Published weights as a network that gives embeddings, with no run and no data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.recipe_fit import Hints
from ringdance.config.resolve import Ranks, resolve_new
from ringdance.config.settings import Overrides
from ringdance.features.embedding import no_classifier
from ringdance.inference.trained import Trained, named_network
from ringdance.runs.folder import RunFolder
from ringdance.runs.heads import classifier_name
from ringdance.runs.initial_head import load_without_classifier
from ringdance.runs.initial_weights import model_errors, read_initial_weights
from ringdance.runs.networks import create_network
from ringdance.training.preprocessing import preprocessing_of
from ringdance.utils import printable, warn

_RANKS, _RECIPE = Ranks(1), "finetune"  # Its preprocessing is ImageNet's.
_BATCH_SIZE = 32


def is_backbone(source: str) -> bool:
    """Tell published weights from a run's folder, a checkpoint, and a path that does not exist."""
    path = Path(source).expanduser()
    if source.startswith(models.hub.PREFIX):
        return True
    if path.is_dir():
        run = RunFolder(path)
        is_run = any(map(os.path.exists, (run.best, *run.resumable_files)))
        return not is_run and any(os.path.exists(path / name) for name in models.hub.WEIGHT_NAMES)
    with model_errors():
        return path.exists() and not models.is_checkpoint_file(path)


def load_backbone(source: str, model: Any, plugins: Sequence[str], typed: Overrides) -> Trained:
    """Load weights as --weights does. `typed` replaces parts of their preprocessing."""
    with named_network(model, plugins) as arch, model_errors():
        typed = typed | {"weights": source, "precision": "fp32", "val_batch_size": _BATCH_SIZE}
        typed = check_layer(typed | ({"arch": arch} if arch else {}))
        unfitted = resolve_new(typed, _RANKS, Hints(_RECIPE)).settings
        initial = read_initial_weights(unfitted, typed, needs_classifier=False)
        assert initial
        hints = Hints(_RECIPE, published=initial.published)
        settings = resolve_new(typed, _RANKS, hints).settings
        steps = preprocessing_of(settings)
        if not ("mean" in initial.published or {"image_size", "mean", "std"} <= typed.keys()):
            warn(
                f"it is not known how pictures are prepared for {printable(source)}, so ImageNet's "
                "way fills in for what --image-size, --resize-mode, --mean and --std do not give. "
                "If it is an export, name its run instead."
            )
        # A user's network may insist on its number of classes.
        rows = (initial.rows or 2) if models.architecture(settings.arch).custom else 1
        network = create_network(
            settings, rows, torch.device("cpu"), torch.float32, steps.input_shape
        )
        if not classifier_name(settings):
            raise no_classifier(settings.arch)
        load_without_classifier(network, settings, initial.weights)
        network.eval().requires_grad_(False)
        origin = initial.weights.source
        return Trained(
            network, [], steps, settings, None, origin, classifier=classifier_name(settings)
        )

"""A checkpoint as one plain network, with all that is needed to use it."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.settings import Settings, pick
from ringdance.data.transforms.augment import Preprocessing
from ringdance.inference.large_classifier import LargeClassifier
from ringdance.objectives.thresholds import DEFAULT_THRESHOLD
from ringdance.registry import NETWORKS
from ringdance.registry.plugins import allowing
from ringdance.registry.table import object_name
from ringdance.runs.checkpoint_file import DamagedCheckpoint, best_part
from ringdance.runs.earlier_norms import report_lost_activations
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import Entry, StoredHead
from ringdance.runs.heads import classifier_name
from ringdance.runs.initial_weights import model_errors
from ringdance.runs.networks import (
    create_network,
    load_stored_weights,
    users_networks,
)
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runtime.precision import weight_type
from ringdance.utils import UserError, printable

ClassifierUse = Literal["whole", "streamed", "unused"]


@dataclass(frozen=True)
class Calibration:
    """Changes logits by one of `scales` and `shifts` for all classes, or by one for each."""

    scales: tuple[float, ...]
    shifts: tuple[float, ...]

    def applied(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the calibrated `logits` (... x C), in float64 so that no two become equal."""
        logits = logits.double()
        return logits * logits.new_tensor(self.scales) + logits.new_tensor(self.shifts)


@dataclass(frozen=True)
class Trained:
    """A run's model, with its classes and its preprocessing.

    `decoded_size` is the side at which the run held small images, before it resized them.
    A multi-label model has `thresholds`: for each class, the probability from which it is given.
    With a `calibration`, they are of the calibrated probabilities.

    `classifier` names that layer of the model, if one is known. Beside a `large_classifier` it only
    holds the place.
    """

    model: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    settings: Settings
    decoded_size: int | None
    origin: str
    thresholds: tuple[float, ...] | None = None
    calibration: Calibration | None = None
    classifier: str = ""
    large_classifier: LargeClassifier | None = None


def checkpoint_of(source: Path) -> Path:
    """Return the file to load: a run's best model, or before its first validation the latest."""
    if not source.exists():
        raise UserError(f"{source} does not exist.\nName a run's folder, or a checkpoint in it.")
    if not source.is_dir():
        return source
    run = RunFolder(source)
    for file in (run.best, *run.resumable_files):
        if file.is_file():
            return file
    raise UserError(f"{source} holds no checkpoint.\n`ringdance runs` lists the runs.")


def load_trained(
    source: Path,
    model: Any = None,
    plugins: Iterable[str] = (),
    classifier: ClassifierUse = "whole",
) -> Trained:
    """Load a run's model on the CPU, in evaluation mode.

    A sharded `classifier` comes whole. If it may be "streamed", a large one stays on the disk. If
    it is "unused", the model's logits may mean nothing.

    A user's own network needs its code: either `model`, which is a name, a factory or a module to
    copy, or the modules in `plugins`. Nothing else is imported.
    """
    file = checkpoint_of(source)
    try:
        opened = open_checkpoint(file)
    except DamagedCheckpoint as damage:
        raise UserError(f"{damage}.\nName another of the run's .pt files.") from damage
    with contextlib.ExitStack() as open_files, named_network(model, plugins) as arch:
        open_files.callback(opened.head_files.close)
        trained = _trained(opened, arch, classifier)
        if trained.large_classifier:
            open_files.pop_all()
        return trained


def with_normalisation(trained: Trained, mean: Any, std: Any) -> Trained:
    """Supply the `mean` and `std` of the transform that made a run's float tensors, if given."""
    if mean is None and std is None:
        return trained
    if mean is None or std is None:
        raise UserError("Only one of mean and std is given.\nGive both, or neither.")
    if not trained.preprocessing.tensor_shape:
        raise UserError(
            "ringdance normalised this run's images itself, so its mean and std are known.\n"
            "Leave them out."
        )
    checked = check_layer({"mean": mean, "std": std})
    steps = replace(trained.preprocessing, mean=checked["mean"], std=checked["std"])
    return replace(trained, preprocessing=steps)


def with_threshold(trained: Trained, threshold: float | None) -> Trained:
    """Put one `threshold`, if it is given, in place of those of a multi-label model's classes."""
    if threshold is None:
        return trained
    if trained.thresholds is None:
        raise UserError(
            "A threshold is for multi-label runs, and this run gives each image one class.\n"
            "Leave out --threshold (in Python, threshold=), and filter the rows by confidence."
        )
    if not isinstance(threshold, numbers.Real) or not 0 <= threshold <= 1:
        raise UserError(
            f"The threshold is {threshold!r}.\nGive a probability from 0 to 1, such as 0.5."
        )
    return replace(trained, thresholds=(float(threshold),) * len(trained.classes))


@contextlib.contextmanager
def named_network(model: Any, plugins: Iterable[str]) -> Iterator[str | None]:
    """Make the user's networks known within this block. Gives the name of `model`, if any."""
    names = [model] if isinstance(model, str) else []
    with allowing(plugins, names), users_networks():
        if model is None or isinstance(model, str):
            yield model
        else:
            with NETWORKS.holding(object_name(model), model) as name:
                yield name


def _trained(opened: OpenCheckpoint, arch: str | None, use: ClassifierUse) -> Trained:
    file, checkpoint = opened.path, opened.content
    settings = Settings(**check_layer(pick(checkpoint["settings"], Settings), str(file)))
    if arch and arch != settings.arch:
        settings = _with_users_network(settings, arch)
    classes = checkpoint["classes"]
    steps = Preprocessing.from_description(checkpoint["preprocessing"])
    device, dtype = torch.device("cpu"), weight_type(settings.precision)
    entries, large = best_part(checkpoint).get("head_files", []), None
    is_left_out = bool(entries) and _may_leave_out_classifier(settings, use)
    rows = 1 if is_left_out else len(classes)
    model = create_network(settings, rows, device, dtype, steps.input_shape)
    model.eval().requires_grad_(False)
    name = classifier_name(settings)
    if is_left_out:
        state = checkpoint["model"] | model.get_submodule(name).state_dict(prefix=f"{name}.")
    else:
        state = checkpoint["model"] | _large_head(model, entries, opened)
    if is_left_out and use == "streamed":
        large = LargeClassifier(entries, opened.head_files, settings, len(classes))
    load_stored_weights(model, settings.arch, state, str(file))
    report_lost_activations(model, checkpoint, will_train=False)
    origin = f"{file} at step {checkpoint['progress']['step']}"
    thresholds = None
    if settings.multi_label:  # The checkpoint has none before the first validation.
        thresholds = tuple(checkpoint.get("thresholds") or [DEFAULT_THRESHOLD] * len(classes))
    decoded_size = checkpoint.get("decoded_size")
    return Trained(
        model, classes, steps, settings, decoded_size, origin, thresholds, None, name, large
    )


def _may_leave_out_classifier(settings: Settings, use: ClassifierUse) -> bool:
    """A user's network always makes its whole classifier, and thresholds need all logits."""
    with model_errors():
        chosen = models.architecture(settings.arch)
    if use == "whole" or chosen.custom or len(chosen.classifiers) > 1:
        return False
    return use == "unused" or not settings.multi_label


def _with_users_network(settings: Settings, arch: str) -> Settings:
    """A user's network may come under another name, as when its module has moved."""
    if models.is_built_in(settings.arch):
        raise UserError(
            f"The run's network is the built-in {settings.arch}, and not {printable(arch)}.\n"
            "Leave out -a (in Python, model=)."
        )
    return settings.model_copy(update={"arch": arch})


def _large_head(
    model: nn.Module, entries: list[Entry], opened: OpenCheckpoint
) -> dict[str, torch.Tensor]:
    """Fills the model's own tensors piece by piece, so that they are never held twice."""
    stored = StoredHead({}, entries, opened.path.parent, opened.head_files)
    for entry in entries:
        key, rows = tuple(entry["key"]), range(*entry["rows"])
        model.get_parameter(key[1])[rows.start : rows.stop] = stored.rows(key, rows)
    return {key[1]: model.get_parameter(key[1]) for key in stored.keys}

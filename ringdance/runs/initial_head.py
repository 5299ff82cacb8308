"""The last layers of --weights, where they are more than a plain classifier in the same file."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from ringdance import models
from ringdance.config.settings import Overrides, Settings
from ringdance.runs.checkpoint_layout import check_head_files
from ringdance.runs.head_files import Entry, Key, StoredHead
from ringdance.runs.heads import classifier_name
from ringdance.runs.open_checkpoint import open_head_files
from ringdance.utils import UserError


def head_settings(weights: models.Weights, settings: Settings, arch: str) -> Overrides:
    """Return the embedding size and the margin of `weights`, as far as they have either."""
    if weights.head_settings is not None:
        return weights.head_settings
    # A bare state dict shows a projection. That it has a margin, only the user can say.
    path, found = models.architecture(arch).classifier, {}
    path = path or _place_of_projection(weights, settings, arch)
    projection = weights.state.get(f"{path}.projection.weight")
    if projection is not None and projection.ndim == 2:
        found["embedding_size"], path = len(projection), f"{path}.classifier"
    has_rows_alone = f"{path}.weight" in weights.state and f"{path}.bias" not in weights.state
    return found | ({"margin": settings.margin} if has_rows_alone else {})


def _place_of_projection(weights: models.Weights, settings: Settings, arch: str) -> str:
    """A user's classifier is not known yet. It is a layer that the weights have a projection in."""
    ending = ".projection.weight"
    places = [key.removesuffix(ending) for key in weights.state if key.endswith(ending)]
    if not places:
        return ""
    rows = weights.state.get(f"{places[-1]}.classifier.weight")
    class_count = settings.num_classes if rows is None or not rows.ndim else len(rows)
    own = models.create_meta_model(arch, class_count, settings.stem).state_dict()
    return next((place for place in places if f"{place}.weight" in own), "")


def without_head(weights: models.Weights, arch: str) -> models.Weights:
    """Return the weights of the backbone alone."""
    head = f"{models.architecture(arch).classifier}."
    state = {key: value for key, value in weights.state.items() if not key.startswith(head)}
    return replace(weights, state=state)


def model_files(weights: models.Weights) -> list[Entry]:
    """Return the files of a large classifier. Empty if the checkpoint was copied without them."""
    source = Path(weights.source)
    check_head_files(weights.head_files, source)
    entries = [entry for entry in weights.head_files if entry["key"][0] == "model"]
    if not entries:
        return []
    with contextlib.closing(open_head_files(source)) as files:
        return entries if files.holds(entries) else []


def load_without_classifier(model: nn.Module, settings: Settings, weights: models.Weights) -> None:
    """Load all of `weights` but their classifier. A projection loads if it has the run's size."""
    path = models.architecture(settings.arch).classifier
    head = model.get_submodule(path)
    model.set_submodule(path, nn.Linear(1, 1))
    try:
        backbone = without_head(weights, settings.arch)
        models.apply_weights(model, settings.arch, backbone, False, settings.input_size)
    finally:
        model.set_submodule(path, head)
    projection = _tensors_of(weights, f"{path}.projection")
    if isinstance(head, models.ProjectedClassifier):
        own = head.projection.state_dict()
        if not models.mismatches(own, projection):
            head.projection.load_state_dict(projection)


@contextlib.contextmanager
def stored_classifier(
    model: nn.Module, settings: Settings, weights: models.Weights
) -> Iterator[StoredHead]:
    """Give the classifier of `weights`, to be read by ranges of rows."""
    name, source = classifier_name(settings), Path(weights.source)
    inline = _tensors_of(weights, name)
    whole: dict[Key, Tensor] = {
        ("model", f"{name}.{role}"): tensor for role, tensor in inline.items()
    }
    with contextlib.closing(open_head_files(source)) as files:
        stored = StoredHead(whole, model_files(weights), source.parent, files)
        own = {("model", key) for key, _ in model.get_submodule(name).named_parameters(name)}
        if set(stored.keys) != own:
            raise UserError(
                f"The classifier in {source} is not of the kind that this run has.\n"
                "Give the --margin and the --embedding-size that it was trained with."
            )
        yield stored


def _tensors_of(weights: models.Weights, layer: str) -> dict[str, Tensor]:
    keys = {role: f"{layer}.{role}" for role in ("weight", "bias")}
    return {role: weights.state[key] for role, key in keys.items() if key in weights.state}

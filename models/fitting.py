"""Putting weights from elsewhere into a network, whose classes may be other than theirs."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from .custom_trial import CLASSIFIER_KINDS
from .errors import ModelError
from .image_sizes import ImageSize, size_text
from .positions import with_resampled_positions
from .registry import Architecture, architecture, create_meta_model
from .weights import Weights, first_few, load_weights, mismatches, unwrapped, with_own_prefix

State = dict[str, Tensor]


def fit_weights(
    weights: Weights, name: str, stems: Sequence[str], image_size: ImageSize
) -> tuple[str, int | None]:
    """Return the first of `stems` that the weights fit, and their number of classes.

    That number is None if they have no classifier. None of the zoo's networks is allocated.
    Whether they fit a user's network shows only in `apply_weights`, once it has seen the data.
    """
    chosen = architecture(name)
    if chosen.custom:
        return stems[0], _class_count_for_custom(weights, name)
    failures = []
    for stem in stems:
        model = create_meta_model(name, 1, stem, image_size)
        own = _state(model)
        given = _in_our_terms(weights.state, own, chosen)
        given = with_resampled_positions(given, model, image_size, _trained_size(weights))
        classifier = given.get(f"{chosen.classifier}.weight")
        rows = len(classifier) if classifier is not None and classifier.ndim else None
        for key in _classifier_keys(own, chosen):
            if rows is None:
                del own[key]
            else:
                own[key] = own[key].expand(rows, *own[key].shape[1:])
        problems = mismatches(own, given)
        if not problems:
            return stem, rows
        failures.append((problems, stem))
    problems, stem = min(failures, key=lambda failure: len(failure[0]))
    variant = "" if chosen.external else f" with the {stem} stem"
    raise _misfit(weights, name, own, problems, variant)


def _class_count_for_custom(weights: Weights, name: str) -> int | None:
    if weights.classes:
        return len(weights.classes)
    # A bare state dict names no classes, and its keys may be in any order.
    model = create_meta_model(name, 2, "small")
    state = with_own_prefix(weights.state, model.state_dict())
    paths = [path for path, layer in model.named_modules() if isinstance(layer, CLASSIFIER_KINDS)]
    last = state.get(unwrapped(f"{paths[-1]}.weight")) if paths else None
    if last is None or not last.ndim:
        return None
    return len(last)


def apply_weights(
    model: nn.Module,
    name: str,
    weights: Weights,
    keep_classifier: bool,
    image_size: ImageSize | None = None,
) -> None:
    """Load `weights`. Without `keep_classifier`, the model's own classifier stays.

    With the `image_size` that the model was built for, position embeddings are resampled to it.
    """
    chosen, own = architecture(name), _state(model)
    given = _in_our_terms(weights.state, own, chosen)
    if image_size and not chosen.custom:
        given = with_resampled_positions(given, model, image_size, _trained_size(weights))
    if not keep_classifier:
        fresh = _classifier_keys(own, chosen)
        if chosen.custom:
            fresh += _keys_sized_by_classes(own, given, weights)
        if not fresh:
            raise ModelError(
                f"The weights in {weights.source} are for other classes, and {name} has no "
                "classifier that could be made anew.\nEnd the network in an nn.Linear with one "
                "output for each class, or load the weights in your own code."
            )
        given |= {key: own[key] for key in fresh}
    problems = mismatches(own, given)
    if problems:
        raise _misfit(weights, name, own, problems)
    load_weights(model, given)


def _state(model: nn.Module) -> State:
    return {unwrapped(key): value for key, value in model.state_dict().items()}


def _classifier_keys(own: State, chosen: Architecture) -> list[str]:
    layers = [unwrapped(path) for path in chosen.classifiers]
    return [key for key in own if key.rpartition(".")[0] in layers]


def _keys_sized_by_classes(own: State, given: State, weights: Weights) -> list[str]:
    """The tensors that differ only in the number of classes, as those of an auxiliary head do."""
    if not weights.classes:
        return []
    keys = []
    for key in own.keys() & given.keys():
        sizes = zip(given[key].shape, own[key].shape, strict=False)
        if {theirs for theirs, ours in sizes if theirs != ours} == {len(weights.classes)}:
            keys.append(key)
    return keys


def _in_our_terms(state: Mapping[str, Tensor], own: State, chosen: Architecture) -> State:
    """`state` without the differences that leave the function as it is."""
    state = with_own_prefix(state, own)
    other_names = (
        (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # torchvision's DenseNet files
        (r"\.shortcut\.", ".downsample."),  # kuangliu/pytorch-cifar, and so is the next
        (r"^(?:linear|classifier)\.(weight|bias)$", rf"{chosen.classifier}.\1"),
    )
    given = {}
    for key, value in state.items():
        if key not in own:
            if key.startswith(chosen.ignored_keys):
                continue
            renamed = (re.sub(pattern, ours, key) for pattern, ours in other_names)
            key = next((new for new in renamed if new in own and new not in state), key)
        given[key] = value
    weight = f"{chosen.classifier}.weight"
    if weight in given and own[weight].ndim == 2 and given[weight].shape[2:] == (1, 1):
        given[weight] = given[weight].flatten(1)  # timm's is a 1x1 convolution after the pooling.
    # Files from before torch 0.4.1 have no such counters.
    return {
        key: value for key, value in own.items() if key.endswith(".num_batches_tracked")
    } | given


def _trained_size(weights: Weights) -> tuple[int, int] | None:
    steps = weights.preprocessing or {}
    if not steps.get("image_size"):
        return None
    return steps["image_size"], steps.get("image_width") or steps["image_size"]


def _prefix_of_network(state: Mapping[str, Tensor], own: State) -> str | None:
    """The prefix of the network's keys, if `state` has other entries too, such as a loss's."""
    first = next(iter(own), "")
    for prefix in (key.removesuffix(first) for key in state if key.endswith(f".{first}")):
        has_others = any(not key.startswith(prefix) for key in state)
        if has_others and all(prefix + key in state for key in own):
            return prefix
    return None


def _misfit(
    weights: Weights, name: str, own: State, problems: list[str], variant: str = ""
) -> ModelError:
    prefix = _prefix_of_network(weights.state, own)
    if prefix:
        others = first_few([key for key in weights.state if not key.startswith(prefix)])
        return ModelError(
            f"{weights.source} holds {name} under {prefix!r}, and also other entries: {others}."
            f"\nIf those are no part of the network, save only the keys that begin with {prefix!r}."
        )
    trained = _trained_size(weights)
    size = size_text(trained) if trained else None
    if architecture(name).custom:
        remedy = "Give the network that they were trained with, as its code was then."
    elif weights.arch and weights.arch != name:
        remedy = f"They are for {weights.arch}: use -a {weights.arch}."
    elif any(re.search("pos_embed|relative_position", problem) for problem in problems):
        remedy = f"Use the --image-size that they were trained at{f', {size}' if size else ''}."
    else:
        remedy = "Give the -a and the --stem that they were trained with."
    problems = sorted(problems, key=lambda problem: "num_batches_tracked" in problem)
    cause = f"The weights in {weights.source} do not fit {name}{variant}: {first_few(problems)}."
    return ModelError(f"{cause}\n{remedy}")

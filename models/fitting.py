"""Putting weights from elsewhere into a network, whose classes may be other than theirs."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from .errors import ModelError
from .registry import Architecture, architecture, create_meta_model
from .weights import Weights, first_few, load_weights, mismatches, unwrapped

State = dict[str, Tensor]


def fit_weights(
    weights: Weights, name: str, stems: Sequence[str], image_size: int
) -> tuple[str, int | None]:
    """The first of `stems` that the weights fit, and their number of classes.

    That number is None if they have no classifier. No real network is allocated.
    """
    chosen = architecture(name)
    failures = []
    for stem in stems:
        own = _state(create_meta_model(name, 1, stem, image_size))
        given = _in_our_terms(weights.state, own, chosen)
        classifier = given.get(f"{chosen.classifier}.weight")
        rows = len(classifier) if classifier is not None and classifier.ndim else None
        for key in _classifier_keys(own, chosen):
            if rows is None:
                del own[key]
            else:
                own[key] = own[key].expand(rows, *own[key].shape[1:])
        if not (problems := mismatches(own, given)):
            return stem, rows
        failures.append((problems, stem))
    problems, stem = min(failures, key=lambda failure: len(failure[0]))
    raise _misfit(weights, name, problems, "" if chosen.external else f" with the {stem} stem")


def apply_weights(model: nn.Module, name: str, weights: Weights, keep_classifier: bool) -> None:
    """Load `weights`. Without `keep_classifier`, the model's own classifier stays."""
    chosen, own = architecture(name), _state(model)
    given = _in_our_terms(weights.state, own, chosen)
    if not keep_classifier:
        given |= {key: own[key] for key in _classifier_keys(own, chosen)}
    if problems := mismatches(own, given):
        raise _misfit(weights, name, problems)
    load_weights(model, given)


def _state(model: nn.Module) -> State:
    return {unwrapped(key): value for key, value in model.state_dict().items()}


def _classifier_keys(own: State, chosen: Architecture) -> list[str]:
    return [key for key in own if key.rpartition(".")[0] in chosen.classifiers]


def _in_our_terms(state: Mapping[str, Tensor], own: State, chosen: Architecture) -> State:
    """`state` without the differences that leave the function as it is."""
    other_names = (
        (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # torchvision's DenseNet files
        (r"\.shortcut\.", ".downsample."),  # kuangliu/pytorch-cifar, and so is the next
        (r"^(?:linear|classifier)\.(weight|bias)$", rf"{chosen.classifier}.\1"),
    )
    given = {}
    for key, value in state.items():
        key = unwrapped(key)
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


def _misfit(weights: Weights, name: str, problems: list[str], variant: str = "") -> ModelError:
    size = (weights.preprocessing or {}).get("image_size")
    if weights.arch and weights.arch != name:
        remedy = f"They are for {weights.arch}: use -a {weights.arch}."
    elif any(re.search("pos_embed|relative_position", problem) for problem in problems):
        remedy = f"Use the --image-size that they were trained at{f', {size}' if size else ''}."
    else:
        remedy = "Give the -a and the --stem that they were trained with."
    problems = sorted(problems, key=lambda problem: "num_batches_tracked" in problem)
    cause = f"The weights in {weights.source} do not fit {name}{variant}: {first_few(problems)}."
    return ModelError(f"{cause}\n{remedy}")

"""Networks by name. Each is features followed by a named linear classifier."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from models.classifier import make_classifier
from models.lenet import lenet
from models.quicknet import quicknet
from models.resnet import resnet18

_LARGEST_SMALL_IMAGE = 64


@dataclass(frozen=True)
class Architecture:
    """`build` takes whether the stem is the small one. Its `classifier` is then replaced."""

    build: Callable[[bool], nn.Module]
    classifier: str


ZOO = {
    "lenet": Architecture(lenet, "classifier"),
    "quicknet": Architecture(quicknet, "classifier"),
    "resnet18": Architecture(resnet18, "fc"),
}


def stem_for(image_size: int) -> str:
    return "small" if image_size <= _LARGEST_SMALL_IMAGE else "large"


def create_model(name: str, num_classes: int, stem: str = "small", seed: int = 0) -> nn.Module:
    """A network whose weights depend on the arguments alone. `stem` is small or large."""
    if name not in ZOO or stem not in ("small", "large"):
        raise ValueError(f"no {name} with a {stem} stem; the zoo has {', '.join(ZOO)}")
    architecture = ZOO[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = architecture.build(stem == "small")
        placeholder = model.get_submodule(architecture.classifier)
        assert isinstance(placeholder, nn.Linear)
        has_bias = placeholder.bias is not None
        classifier = make_classifier(placeholder.in_features, num_classes, has_bias, seed)
    model.set_submodule(architecture.classifier, classifier)
    return model

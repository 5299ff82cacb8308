"""Networks by name: the zoo's, those of three libraries, and for a while a user's own."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import nn

from . import (
    densenet,
    dla,
    preact_resnet,
    regnet,
    resnet,
    resnext,
    senet,
    timm_models,
    torchvision_models,
    transformers_models,
    vgg,
    wide_resnet,
)
from .airbench import airbench94, airbench96, quicknet
from .alexnet import alexnet
from .bag_of_tricks import resnet_bag_of_tricks
from .classifier import classifier_like
from .custom import build_custom, seeded
from .custom_trial import Inputs, fit_to_inputs
from .errors import ModelError, first_line
from .image_sizes import ImageSize, sides, size_text
from .lenet import lenet
from .meta import on_meta
from .mobilenet import mobilenet_v2
from .zero_init import zero_init_residuals

STEMS = ("small", "large")

_LARGEST_SMALL_IMAGE = 64
_CLOSE_ENOUGH = 0.75  # For a suggestion. difflib's own 0.6 finds a name for most words.
_TELLTALE_CLASSES = 1009  # A prime, so that no hidden layer has this width.


@dataclass(frozen=True)
class Architecture:
    """Describes how a network is built, and which of its layers is the classifier.

    `build` takes whether the stem is the small one, and `create_model` replaces the `classifier`.

    Networks outside the zoo are `external`: they have one stem, and `build` also takes the image
    size. A few have `further_classifiers`, such as a distillation head. Keys that begin with one
    of `ignored_keys` belong to layers that the published network has and this one leaves out.

    A `custom` network is a user's. Its `build` takes the number of classes, and nothing is
    replaced. Its `classifier` is empty until `create_model` has found one by trying the network.
    """

    build: Callable[..., nn.Module]
    classifier: str
    external: bool = False
    further_classifiers: tuple[str, ...] = ()
    ignored_keys: tuple[str, ...] = ()
    custom: bool = False

    @property
    def classifiers(self) -> tuple[str, ...]:
        """The names of all layers that have a row for each class."""
        if not self.classifier:
            return ()
        return (self.classifier, *self.further_classifiers)


def _family(
    build: Callable[[str, bool], nn.Module], names: Iterable[str], classifier: str
) -> dict[str, Architecture]:
    return {name: Architecture(partial(build, name), classifier) for name in names}


ZOO = {
    "lenet": Architecture(lenet, "classifier"),
    "quicknet": Architecture(quicknet, "classifier"),
    "airbench94": Architecture(airbench94, "classifier"),
    "airbench96": Architecture(airbench96, "classifier"),
    "resnet_bag_of_tricks": Architecture(resnet_bag_of_tricks, "classifier"),
    "alexnet": Architecture(alexnet, "classifier.6"),
    **_family(vgg.vgg, vgg.NAMES, "classifier.6"),
    **_family(resnet.resnet, resnet.NAMES, "fc"),
    **_family(preact_resnet.preact_resnet, preact_resnet.NAMES, "head.fc"),
    **_family(resnet.resnet, wide_resnet.TORCHVISION_NAMES, "fc"),
    **_family(wide_resnet.wide_resnet, wide_resnet.NAMES, "head.fc"),
    **_family(resnet.resnet, resnext.TORCHVISION_NAMES, "fc"),
    **_family(resnext.resnext29, resnext.NAMES, "fc"),
    **_family(densenet.densenet, densenet.NAMES, "classifier"),
    **_family(senet.senet, senet.NAMES, "fc"),
    "mobilenet_v2": Architecture(mobilenet_v2, "classifier.1"),
    **_family(regnet.regnet, regnet.NAMES, "fc"),
    **_family(dla.dla, dla.NAMES, "fc"),
}


@dataclass
class _CustomNetworks:
    find: Callable[[str], object]
    known: dict[str, Architecture] = field(default_factory=dict)


_scopes = [_CustomNetworks(lambda name: None)]
"""The last one is in use. They nest when, say, a callback loads another run."""


@contextlib.contextmanager
def custom_networks(find: Callable[[str], object]) -> Iterator[None]:
    """Let every function here that takes a network's name serve a user's too, within this block.

    `find(name)` returns an `nn.Module`, a factory that makes one from the number of classes, or
    None if the name is not a user's.
    """
    _scopes.append(_CustomNetworks(find))
    try:
        yield
    finally:
        _scopes.pop()


def is_built_in(name: str) -> bool:
    """Tell whether `name` belongs to the zoo, torchvision, timm or transformers."""
    if name in ZOO or name.startswith(timm_models.PREFIX) or transformers_models.is_name(name):
        return True
    return name.isidentifier() and name in torchvision_models.names()


def architecture(name: str) -> Architecture:
    """Look up a user's network, else the zoo's, else that of the prefix, else torchvision's."""
    scope = _scopes[-1]
    if name not in scope.known:
        source = scope.find(name)
        if source is not None:
            build = partial(build_custom, name, source)
            scope.known[name] = Architecture(build, "", external=True, custom=True)
    if name in scope.known:
        return scope.known[name]
    if name in ZOO:
        return ZOO[name]
    if name.startswith(timm_models.PREFIX):
        timm_name = name.removeprefix(timm_models.PREFIX)
        if not timm_models.exists(timm_name):
            raise _unknown(name, timm_models.names(), "ringdance models 'timm:PATTERN'")
        return _external(timm_models.build, timm_name)
    if transformers_models.is_name(name):
        return _external(transformers_models.build, name)
    if name not in torchvision_models.names():
        raise _unknown(name, [*ZOO, *torchvision_models.names()], "ringdance models")
    return _external(torchvision_models.build, name)


def _unknown(name: str, known: list[str], command: str) -> ModelError:
    untagged = name.lower().partition(".")[0]  # timm's names may end in a tag of weights.
    nearest = difflib.get_close_matches(untagged, known, n=1, cutoff=_CLOSE_ENOUGH)
    suggestion = f" Did you mean {nearest[0]}?" if nearest else ""
    shown = repr(name)[1:-1]  # With escapes for line ends.
    return ModelError(
        f"There is no network {shown}.{suggestion}\n`{command}` lists the names. "
        "To use one that a module of yours registers, add --plugin MODULE."
    )


@cache
def _external(build: Callable[..., nn.Module], name: str) -> Architecture:
    """No library names the classifier reliably, so it is found by its width."""
    found = [
        path
        for path, layer in on_meta(partial(build, name, _TELLTALE_CLASSES)).named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == _TELLTALE_CLASSES
    ]
    if not found:
        raise ModelError(f"{name} has no classifier.\nChoose another from `ringdance models`.")

    def build_for(small_stem: bool, image_size: ImageSize | None = None) -> nn.Module:
        try:
            return build(name, 1, image_size)
        except (AssertionError, TypeError, ValueError, RuntimeError) as error:
            if image_size is None:
                raise
            raise ModelError(
                f"{name} cannot be built for images of {size_text(image_size)} pixels: "
                f"{first_line(error)}.\n"
                "Use the --image-size that it was designed for, most often 224."
            ) from error

    ignored_keys = torchvision_models.AUXILIARY_HEADS.get(name, ())
    return Architecture(build_for, found[0], True, tuple(found[1:]), ignored_keys)


def stem_for(image_size: ImageSize) -> str:
    """Return the stem that suits images of this size, by their number of pixels."""
    height, width = sides(image_size)
    return "small" if height * width <= _LARGEST_SMALL_IMAGE**2 else "large"


def create_model(
    name: str,
    num_classes: int,
    stem: str = "small",
    seed: int = 0,
    *,
    image_size: ImageSize | None = None,
    zero_init_residual: bool = False,
    classifier_std: float = 0.0,
    inputs: Inputs | None = None,
) -> nn.Module:
    """Make a network whose weights depend on the arguments alone.

    `stem` is small or large; networks outside the zoo ignore it. `image_size` matters only to
    those that are built for one size, such as ViT. With `classifier_std` > 0 the classifier is
    Gaussian, with zero bias. A user's network keeps the weights that it gives itself.

    With `inputs`, the network takes their device and type. A user's network is also tried on such
    inputs, and then returns plain logits, as any other does.
    """
    chosen = architecture(name)
    if chosen.custom:
        with seeded(seed):
            model = chosen.build(num_classes)
            if inputs:
                found = fit_to_inputs(model, name, num_classes, inputs)
                _scopes[-1].known[name] = replace(chosen, classifier=found)
        return model
    if stem not in STEMS:
        raise ModelError(f"There is no {stem} stem.\nChoose small or large.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        small_stem = stem == "small"
        model = (
            chosen.build(small_stem, image_size) if chosen.external else chosen.build(small_stem)
        )
        for path in chosen.classifiers:
            placeholder = model.get_submodule(path)
            classifier = classifier_like(placeholder, num_classes, seed, classifier_std)
            model.set_submodule(path, classifier)
    if "num_classes" in vars(model):
        vars(model)["num_classes"] = num_classes
    if zero_init_residual:
        zero_init_residuals(model)
    if inputs:
        model.to(inputs.device, inputs.dtype)
    return model


def create_meta_model(
    name: str, num_classes: int, stem: str, image_size: ImageSize | None = None
) -> nn.Module:
    """Make the network of `create_model` on the meta device, for its names and shapes.

    A user's network is made for real, since its code may load or keep tensors.
    """
    # Libraries are imported here, and not while tensors are being diverted.
    if architecture(name).custom:
        return create_model(name, num_classes)
    return on_meta(partial(create_model, name, num_classes, stem, image_size=image_size))

"""timm's networks, as `timm:<name>`, and what timm's files say about them."""

import importlib.util
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from . import densenet, dla, preact_resnet, resnet, resnext, senet, wide_resnet
from .errors import ModelError, first_line
from .image_sizes import ImageSize

PREFIX = "timm:"

# timm's name -> the zoo's, where both compute the same function from the same state dict.
IN_THE_ZOO = {
    name: name
    for name in (
        *resnet.NAMES,
        *wide_resnet.TORCHVISION_NAMES,
        *resnext.TORCHVISION_NAMES,
        *densenet.NAMES,
        *senet.NAMES,
        *dla.NAMES,
    )
} | {name.replace("preact_resnet", "resnetv2_"): name for name in preact_resnet.NAMES}


def library() -> ModuleType:
    """Import timm, or raise a `ModelError` that says how to install it."""
    try:
        return importlib.import_module("timm")
    except ImportError as error:
        raise ModelError(
            f"Networks named {PREFIX}... need timm, which cannot be imported: {first_line(error)}."
            '\nInstall it with pip install timm, or in a checkout pip install ".[timm]".'
        ) from error


def names() -> list[str]:
    """List timm's networks, each with the prefix that -a takes."""
    return [PREFIX + name for name in library().list_models()]


def exists(name: str) -> bool:
    """Tell whether timm has `name`, which has no prefix and may end in a tag such as .a1_in1k."""
    timm = library()
    try:
        return timm.is_model(name) and ("." not in name or bool(timm.get_pretrained_cfg(name)))
    except RuntimeError:  # An unknown tag.
        return False


def build(name: str, num_classes: int, image_size: ImageSize | None = None) -> nn.Module:
    """Build one of timm's networks, without pretrained weights."""
    timm = library()
    config, options = timm.get_pretrained_cfg(name), {}
    if config and config.fixed_input_size and image_size not in (None, config.input_size[-1]):
        options["img_size"] = image_size
    return timm.create_model(name, num_classes=num_classes, **options)


def is_norm_with_activation(layer: nn.Module) -> bool:
    """Whether `layer` computes as timm's BatchNormAct2d: the norm, then `drop`, then `act`."""
    forward = getattr(layer.forward, "__func__", None)
    if forward is None:
        return False
    name = f"{forward.__module__}.{forward.__qualname__}"
    return name == "timm.layers.norm_act.BatchNormAct2d.forward"


def our_name(name: str) -> str | None:
    """The name to build timm's network by. The zoo's is preferred, since it needs no extra."""
    name = name.rpartition("/")[2].partition(".")[0]  # As in hf-hub:timm/resnet18.a1_in1k.
    if name in IN_THE_ZOO:
        return IN_THE_ZOO[name]
    return None if importlib.util.find_spec("timm") and not exists(name) else PREFIX + name


def preprocessing(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """From a pretrained_cfg, at the size that the weights were trained at."""
    if not all(config.get(key) for key in ("input_size", "mean", "std")):
        return None
    size = int(config["input_size"][-1])
    steps = {
        "image_size": size,
        "resize": math.floor(size / (config.get("crop_pct") or 0.875)),
        "interpolation": config.get("interpolation") or "bicubic",
        "mean": [float(value) for value in config["mean"]],
        "std": [float(value) for value in config["std"]],
    }
    if config.get("crop_mode") not in (None, "center"):
        steps["crop_mode"] = config["crop_mode"]
    return steps

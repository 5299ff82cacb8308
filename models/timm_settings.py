"""The preprocessing that timm states: in a pretrained_cfg, or in a training checkpoint's flags."""

import dataclasses
import importlib.util
import math
from collections.abc import Mapping
from typing import Any

from . import timm_models
from .weights import Weights

# What timm's scripts take where neither a flag nor the network's own configuration says.
_GENERAL_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "interpolation": "bicubic",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_RESIZE_MODES = {"squash": "squash", "border": "pad"}
# Any other of a network's arguments may change the function and leave the shapes as they are.
HARMLESS_ARGUMENTS = ("drop", "num_classes", "img_size", "in_chans")


def preprocessing(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """From a pretrained_cfg, with the width and the resize mode where it has them."""
    steps = timm_models.preprocessing(config)
    if steps is None:
        return None
    height, width = map(int, config["input_size"][-2:])
    if height != width:
        resize = math.floor(height / (config.get("crop_pct") or _GENERAL_DEFAULTS["crop_pct"]))
        steps |= {"image_size": height, "image_width": width, "resize": resize}
    # timm cuts out the centre after either mode. Only with a crop_pct of 1 is that all of it.
    if steps.get("crop_mode") in _RESIZE_MODES and steps["resize"] == height:
        steps["resize_mode"] = _RESIZE_MODES[steps.pop("crop_mode")]
    if steps.get("resize_mode") == "pad":
        steps["border_colour"] = [round(255 * value) for value in steps["mean"]]
    return steps


def with_training_flags(weights: Weights, flags: Mapping[str, Any]) -> Weights:
    """Add the preprocessing of timm's train.py under `flags`, and say where it comes from."""
    stated, name = _stated(flags), str(flags.get("model"))
    left_open = [key for key in _GENERAL_DEFAULTS if key not in stated]
    own_defaults = _defaults_of_network(name)
    config = _GENERAL_DEFAULTS | own_defaults | stated
    note, warnings = "the preprocessing is the one that they state", []
    if left_open:
        whose = f"defaults for {name}" if own_defaults else "general defaults"
        values = ", ".join(f"{key} {config[key]}" for key in left_open)
        note += f", with timm's {whose} where they are silent: {values}"
    if left_open and not own_defaults:
        warnings.append(
            f"{weights.source} leaves {', '.join(left_open)} to timm's defaults for {name}, which "
            "cannot be looked up here, so the general ones are used. Install timm, or check "
            "--image-size, --val-resize, --interpolation, --mean and --std."
        )
    changes = [k for k in flags.get("model_kwargs") or () if not k.startswith(HARMLESS_ARGUMENTS)]
    if flags.get("gp") not in (None, "avg", "fast"):
        changes.append("gp")
    if changes:
        warnings.append(
            f"{weights.source} was trained with timm's {', '.join(changes)} set, and ringdance "
            f"builds {name} without. If that changes the network, give -a module:factory."
        )
    return dataclasses.replace(
        weights,
        stem="large",  # Whatever the size of the images: timm has no other.
        preprocessing=preprocessing(config),
        notes=(note,),
        warnings=tuple(warnings),
    )


def _stated(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the entries of a pretrained_cfg."""
    stated = {key: flags[key] for key in (*_GENERAL_DEFAULTS, "crop_mode") if flags.get(key)}
    size = stated.get("input_size") or flags.get("img_size")
    if size:
        stated["input_size"] = (3, size, size) if isinstance(size, int) else size
    for key in ("mean", "std"):
        if len(stated.get(key, ())) == 1:
            stated[key] = [*stated[key]] * 3
    return stated


def _defaults_of_network(name: str) -> dict[str, Any]:
    """Empty without timm, or if it does not know the network."""
    if not importlib.util.find_spec("timm"):
        return {}
    name = name.rpartition("/")[2]  # As in hf-hub:timm/resnet18.a1_in1k.
    config = timm_models.library().get_pretrained_cfg(name) if timm_models.exists(name) else None
    if config is None:
        return {}
    return {key: getattr(config, key) for key in (*_GENERAL_DEFAULTS, "crop_mode")}

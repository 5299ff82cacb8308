"""Repositories in the format of the transformers library. None of their code is ever run."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import transformers_models
from .errors import ModelError, first_line
from .weights import Weights

PREPROCESSOR_NAME = "preprocessor_config.json"

_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's order.
_LEAST_SQUASHED_SIDE = 384  # From this size on, ConvNeXt's preprocessing crops nothing.


def checked_config(entries: Mapping[str, Any], source: str) -> Any:
    """Make the library's configuration, or raise a `ModelError` if its network cannot be used."""
    if entries.get("auto_map"):
        raise ModelError(
            f"{source} brings code of its own for its network, and ringdance runs none.\n"
            "If you trust it, build the network in a module of yours, and give -a module:factory."
        )
    try:
        return transformers_models.config_from(entries)
    except ModelError:
        raise
    except Exception as error:  # The library validates with errors of its own.
        raise _unreadable(f"The config.json of {source}", error) from error


def described(weights: Weights, entries: Mapping[str, Any], folder: Path) -> Weights:
    """Give `weights` their network's name and keys, and the classes and preprocessing."""
    config = checked_config(entries, weights.source)
    name = transformers_models.name_of(config)
    with transformers_models.silenced():
        state = _with_todays_keys(weights, name, config.num_labels)
        steps, warnings = _preprocessing(folder, weights.source)
    has_classifier = any(".classifier." in key for key in state)
    return dataclasses.replace(
        weights,
        state=state,
        arch=name,
        stem="large",
        classes=_classes(config.id2label) if has_classifier else None,
        preprocessing=steps,
        warnings=warnings,
    )


def _unreadable(what: str, error: Exception) -> ModelError:
    return ModelError(f"{what} cannot be used: {first_line(error)}.\nDownload or copy it again.")


def _with_todays_keys(weights: Weights, name: str, class_count: int) -> dict[str, Tensor]:
    """The library renames a file's keys as it loads them, and drops those of other heads."""
    config = transformers_models.config_of(name)
    config.num_labels = class_count
    try:
        with torch.random.fork_rng(devices=[]):
            network, report = transformers_models.network_class(config).from_pretrained(
                None,
                config=config,
                state_dict=dict(weights.state),
                dtype=torch.float32,
                output_loading_info=True,
            )
    except Exception as error:
        raise ModelError(
            f"The weights in {weights.source} do not fit the config.json beside them.\n"
            "Download or copy both again."
        ) from error
    loaded = network.state_dict().items()
    return {f"network.{key}": value for key, value in loaded if key not in report["missing_keys"]}


def _classes(by_number: Mapping[int, Any]) -> list[str] | None:
    """None for ImageNet-1k, which ringdance knows by its wnids, and for mere placeholders."""
    names = [str(name) for _, name in sorted(by_number.items())]
    is_imagenet = len(names) == 1000 and names[0].startswith("tench")
    if is_imagenet or all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    return names


def _preprocessing(folder: Path, source: str) -> tuple[dict[str, Any] | None, tuple[str, ...]]:
    """The steps as `Weights` has them, and warnings."""
    if not (folder / PREPROCESSOR_NAME).is_file():
        return None, (
            f"{source} has no {PREPROCESSOR_NAME}, so its preprocessing is unknown. Check "
            "--image-size, --mean and --std.",
        )
    try:
        # The file's own entries are not enough: each kind of processor has its own defaults.
        processor = transformers_models.library().AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        stated = processor.to_dict()
        steps = _sizes(stated) | _normalisation(stated)
        steps["interpolation"] = _INTERPOLATIONS[stated["resample"]]
    except Exception as error:
        raise _unreadable(f"The {PREPROCESSOR_NAME} of {source}", error) from error
    unmatched = [key for key in ("do_flip_channel_order", "rescale_offset") if stated.get(key)]
    if not unmatched:
        return steps, ()
    return steps, (
        f"{source} was scored with {unmatched[0]}, which ringdance does not apply. Scores may "
        "differ from the published ones.",
    )


def _sizes(stated: Mapping[str, Any]) -> dict[str, Any]:
    size = stated["size"]
    resize = size.get("shortest_edge") or size["height"]
    if stated.get("do_center_crop"):
        crop = stated["crop_size"]
        steps = {"image_size": crop["height"], "resize": resize}
        if "height" in size:  # It is squashed first, which makes no difference to a square.
            steps["crop_mode"] = "squash"
        return steps
    if "height" in size:
        steps = {"image_size": resize, "resize": resize, "resize_mode": "squash"}
        if size["width"] != size["height"]:
            steps["image_width"] = size["width"]
        return steps
    if stated.get("crop_pct") and resize >= _LEAST_SQUASHED_SIDE:
        return {"image_size": resize, "resize": resize, "resize_mode": "squash"}
    return {"image_size": resize, "resize": int(resize / (stated.get("crop_pct") or 1))}


def _normalisation(stated: Mapping[str, Any]) -> dict[str, list[float]]:
    if not stated.get("do_normalize"):
        return {"mean": [0.0] * 3, "std": [1.0] * 3}
    found = {
        name: torch.tensor(stated[f"image_{name}"], dtype=torch.float64) for name in ("mean", "std")
    }
    return {name: values.expand(3).tolist() for name, values in found.items()}

"""Where each trainer's checkpoint keeps its weights, and what else it says about them."""

import argparse
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from . import timm_models, timm_settings, torchvision_models
from .errors import ModelError, first_line
from .weights import Weights, unwrapped

_RINGDANCE_FORMAT_VERSIONS = (1, 2)
_PREPROCESSING_KEYS = ("image_size", "resize", "interpolation", "mean", "std")
_OPTIONAL_PREPROCESSING_KEYS = ("image_width", "resize_mode", "pixel_range")
_MARGIN_KEYS = ("margin", "margin_size", "margin_scale")
# Averaged weights come first, since those are the ones that their trainers score.
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "net", "model_state_dict")


def is_ringdance_checkpoint(content: Any) -> bool:
    """Tell whether a file's content was saved by ringdance."""
    return isinstance(content, Mapping) and {"format_version", "model", "settings"} <= set(content)


def weights_in(content: Any, source: str) -> Weights:
    """Find the weights in `content`, which is a checkpoint or a bare state dict."""
    if is_ringdance_checkpoint(content):
        try:
            return _from_ringdance(content, source)
        except (AttributeError, LookupError, TypeError) as error:
            raise ModelError(
                f"{source} is a ringdance checkpoint with damaged entries.\nCopy it again."
            ) from error
    state = _as_state(content)
    if state:
        return Weights(source, state)
    for key in _STATE_KEYS if isinstance(content, Mapping) else ():
        state = _as_state(content.get(key))
        # torch's AveragedModel counts its updates. Before the first it holds the initial weights.
        updates = state.pop("n_averaged", None)
        if state and (updates is None or updates.any()):
            return _from_other_trainer(content, state, source)
    raise _no_state(source)


def _from_other_trainer(
    content: Mapping[str, Any], state: dict[str, Tensor], source: str
) -> Weights:
    flags = content.get("args")
    if isinstance(flags, argparse.Namespace):
        flags = vars(flags)
    elif not (isinstance(flags, Mapping) and _is_timms(content)):
        flags = {}
    arch, preprocessing = _network(content, flags), _torchvision_preprocessing(flags)
    weights = Weights(source, state, arch, preprocessing=preprocessing)
    # Scripts that began as a copy of timm's keep its flags, but not always its layout.
    if not (flags and _is_timms(content)) and not {"crop_pct", "mean", "std"} <= set(flags):
        return weights
    try:
        return timm_settings.with_training_flags(weights, {"model": content.get("arch"), **flags})
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"The args in {source} state a preprocessing that cannot be read: {first_line(error)}."
            "\nSave its state dict alone, and give --image-size, --mean and --std."
        ) from error


def _is_timms(content: Mapping[str, Any]) -> bool:
    return "arch" in content and ("version" in content or "state_dict_ema" in content)


def _no_state(source: str) -> ModelError:
    return ModelError(
        f"{source} holds no state dict, neither on its own nor under {', '.join(_STATE_KEYS)}.\n"
        "Save model.state_dict() with torch.save."
    )


def _as_state(value: Any) -> dict[str, Tensor]:
    """Empty if `value` is no state dict."""
    if isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(entry, Tensor) for key, entry in value.items()
    ):
        return {unwrapped(key): entry.detach() for key, entry in value.items()}
    return {}


def _from_ringdance(content: Mapping[str, Any], source: str) -> Weights:
    if content["format_version"] not in _RINGDANCE_FORMAT_VERSIONS:
        raise ModelError(
            f"{source} has format_version {content['format_version']!r}, and this ringdance reads "
            f"up to {max(_RINGDANCE_FORMAT_VERSIONS)}.\nUpdate ringdance."
        )
    state = _as_state(content["model"])
    if not state:
        raise _no_state(source)
    settings, stored = content["settings"], content.get("preprocessing")
    classes = list(content["classes"]) if content.get("classes") else None
    preprocessing = None
    if stored and stored["mean"] is not None:  # A run on a user's own tensors may not know it.
        preprocessing = {key: stored[key] for key in _PREPROCESSING_KEYS}
        preprocessing |= {k: stored[k] for k in _OPTIONAL_PREPROCESSING_KEYS if stored.get(k)}
    network = settings.get("arch"), settings.get("stem")
    head = {"embedding_size": settings["embedding_size"]} if settings.get("embedding_size") else {}
    if settings.get("margin", "none") != "none":
        head |= {key: settings[key] for key in _MARGIN_KEYS if key in settings}
    return Weights(
        *(source, state, *network, classes, preprocessing, has_earlier_sync_norms(content)),
        head_settings=head,
        head_files=content.get("head_files", []),
    )


def has_earlier_sync_norms(checkpoint: Mapping[str, Any]) -> bool:
    """Whether the first release's --sync-bn trained it. Later ones store `converted_norms`."""
    is_trained = checkpoint.get("progress", {}).get("step", 0) > 0
    is_synced = bool(checkpoint["settings"].get("sync_bn"))
    return is_trained and is_synced and "converted_norms" not in checkpoint


def _network(content: Mapping[str, Any], flags: Mapping[str, Any]) -> str | None:
    name = flags.get("model") or content.get("arch")
    if not isinstance(name, str):
        return None
    if _is_timms(content):
        return timm_models.our_name(name)
    return name if name in torchvision_models.names() else None


def _torchvision_preprocessing(flags: Mapping[str, Any]) -> dict[str, Any] | None:
    """torchvision's training script takes the sizes as flags, and has ImageNet's statistics."""
    if not {"val_crop_size", "val_resize_size", "interpolation"} <= set(flags):
        return None
    return {
        "image_size": flags["val_crop_size"],
        "resize": flags["val_resize_size"],
        "interpolation": flags["interpolation"],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }

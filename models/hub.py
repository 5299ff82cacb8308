"""Repositories on the Hugging Face hub: their files, and their config.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from . import timm_models, timm_settings, transformers_files
from .errors import ModelError, first_line
from .weight_files import open_regular
from .weights import Weights

PREFIX = "hf:"
CONFIG_NAME = "config.json"
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
MOST_CONFIG_BYTES = 2**30

_EXAMPLE = "hf:timm/resnet50.a1_in1k"


class _NotCached(ModelError):
    """The hub is out of reach, and the cache does not know whether the file exists."""


def download(source: str) -> Path:
    """The cached weights of hf:REPO[@REVISION], with the config.json beside them if it has one."""
    config = _fetch(source, CONFIG_NAME)
    entries = read_config(config, source) if config else {}
    if _is_of_transformers(entries):
        transformers_files.checked_config(entries, source)  # Before the long part.
        _fetch(source, transformers_files.PREPROCESSOR_NAME)
    not_cached = []
    for name in WEIGHT_NAMES:
        try:
            path = _fetch(source, name)
        except _NotCached as error:  # The cache may still hold the weights under the next name.
            not_cached.append(error)
            continue
        if path:
            return path
    if not_cached:
        raise not_cached[0]
    raise ModelError(
        f"{source} has neither {' nor '.join(WEIGHT_NAMES)}.\n"
        "Download its weights yourself, and give --weights the file."
    )


def _fetch(source: str, name: str) -> Path | None:
    """None if the repository has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    repo, _, revision = source.removeprefix(PREFIX).partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None))
    except errors.HFValidationError as error:
        raise ModelError(
            f"{source} is not the name of a repository.\nWrite it as in {_EXAMPLE}."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision or None)
        if cached is not None:  # The cache also records which files a repository lacks.
            return None
        raise _NotCached(
            f"{name} of {source} is not in the cache, and the hub cannot be reached or does not "
            "serve it.\n"
            "Check the name, the network and HF_HUB_OFFLINE, or give --weights a downloaded copy."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"{repo} has no revision {revision}.\nName a branch, a tag or a commit after the @."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{source} does not exist, or is private or gated.\n"
            "Check the name, or set HF_TOKEN to a token that may read it."
        ) from error
    except Exception as error:  # Each version of the client has its own HTTP library.
        raise ModelError(
            f"{source} cannot be downloaded: {first_line(error)}.\n"
            "Check the name, the network and the space in HF_HOME, and try again."
        ) from error


def read_config(path: Path, source: str) -> dict[str, Any]:
    """Read timm's or transformers' description of the weights. Empty if the file is neither."""
    try:
        with open_regular(path) as file:
            if path.stat().st_size > MOST_CONFIG_BYTES:
                raise ValueError(f"it is over the limit of {MOST_CONFIG_BYTES // 2**30} GiB")
            config = json.load(file)
    except FileNotFoundError:
        return {}
    except ModelError:
        raise
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        raise _bad_config(path, error) from error
    if not isinstance(config, dict):
        return {}
    if isinstance(config.get("architecture"), str) or _is_of_transformers(config):
        return config
    return {}


def _is_of_transformers(config: dict[str, Any]) -> bool:
    """timm's own repositories may have the entries of transformers too."""
    if "architecture" in config or "model_type" not in config:
        return False
    return bool({"architectures", "transformers_version"} & config.keys())


def _bad_config(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} cannot be read: {first_line(error)}.\nDownload it again, or move it away."
    )


def with_config(weights: Weights, path: Path) -> Weights:
    """Add to `weights` what the config.json at `path` says, if there is one."""
    config = read_config(path, weights.source)
    if not config:
        return weights
    if _is_of_transformers(config):
        return transformers_files.described(weights, config, path.parent)
    try:
        pretrained = config.get("pretrained_cfg", config)  # Older files are flat.
        preprocessing = timm_settings.preprocessing(pretrained)
        labels = config.get("label_names") or pretrained.get("label_names")
        arguments = config.get("model_args") or ()
        as_named = all(key.startswith(timm_settings.HARMLESS_ARGUMENTS) for key in arguments)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise _bad_config(path, error) from error
    return dataclasses.replace(
        weights,
        arch=timm_models.our_name(config["architecture"]) if as_named else None,
        stem="large",
        classes=[str(label) for label in labels] if isinstance(labels, list) else None,
        preprocessing=weights.preprocessing or preprocessing,  # A checkpoint knows its own best.
    )

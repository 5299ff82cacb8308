"""The image networks of the transformers library.

A network's name holds all that builds it, as in `transformers:dinov2(hidden_size=384)`: the model
type, and the entries of its configuration that differ from the defaults. So a checkpoint needs
neither the repository nor a connection.
"""

import ast
import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .errors import ModelError, first_line
from .image_sizes import ImageSize

PREFIX = "transformers:"

_NAME = re.compile(rf"{PREFIX}([\w-]+)(\(.*\))")
# The library gives these no classifier, so one is put on their pooled output.
_BARE_BACKBONES = ("dinov3_vit", "dinov3_convnext")
# These take other inputs than a batch of images, or fetch a network of another library.
_UNSUITED = ("imagegpt", "perceiver", "shieldgemma2", "siglip2", "timm_wrapper")
# These entries only choose which layers' outputs a detector would get.
_OF_OUTPUTS = ("stage_names", "out_features", "out_indices")


class Classifier(nn.Module):
    """Makes one of the library's classifiers take images of any size, and return plain logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        # Networks without this argument resample their position embeddings unasked, or have none.
        # CLIP's classifier does not name it, but passes it on to its backbone.
        signatures = [inspect.signature(each.forward) for each in (network, *network.children())]
        must_ask = any("interpolate_pos_encoding" in each.parameters for each in signatures)
        self._options = {"interpolate_pos_encoding": True} if must_ask else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images, **self._options).logits


class PooledBackbone(nn.Module):
    """A linear classifier on the pooled output of a backbone."""

    def __init__(self, network: Any, num_classes: int) -> None:
        super().__init__()
        self.network = network
        config = network.config
        widths = getattr(config, "hidden_sizes", None) or [config.hidden_size]
        self.classifier = nn.Linear(widths[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.network(images).pooler_output)


def library() -> ModuleType:
    """Import transformers, or raise a `ModelError` that says how to install it."""
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ModelError(
            "This network is in the format of the transformers library, which cannot be imported: "
            f"{first_line(error)}.\nInstall ringdance with the extra [transformers], as by "
            'pip install ".[transformers]" in a checkout.'
        ) from error


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Keep the library's own reports and progress bars off the terminal within this block."""
    logs = library().logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity(logs.CRITICAL)
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def is_name(name: str) -> bool:
    """Tell whether `name` has the form of these networks' names."""
    return bool(_NAME.fullmatch(name))


def short_name(name: str) -> str:
    """Return any network's name for people to read, which is without a configuration."""
    return name.partition("(")[0] if is_name(name) else name


def name_of(config: Any) -> str:
    """Return the name that builds the network of one of the library's configurations."""
    changes = _changes(config.to_dict(), _config_class(config.model_type)().to_dict())
    entries = ",".join(f"{key}={value!r}" for key, value in sorted(changes.items()))
    return f"{PREFIX}{config.model_type}({entries.replace(', ', ',')})"


def config_from(entries: Mapping[str, Any]) -> Any:
    """Make the library's configuration from the content of a config.json."""
    return _config_class(str(entries["model_type"])).from_dict(dict(entries))


def config_of(name: str) -> Any:
    """Make the library's configuration from a network's name."""
    match = _NAME.fullmatch(name)
    assert match
    kind = _config_class(match[1])
    try:
        call = ast.parse(f"config{match[2]}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("each entry needs a name")
        entries = {str(entry.arg): ast.literal_eval(entry.value) for entry in call.keywords}
        _refuse_unknown(entries, kind().to_dict())
        return kind(**entries)
    except Exception as error:  # The library validates with errors of its own.
        raise ModelError(
            f"{name} describes no network: {first_line(error)}.\n"
            f"Write it as in {PREFIX}vit(hidden_size=192,num_attention_heads=3)."
        ) from error


def network_class(config: Any) -> Any:
    """Return the library's class for a configuration: its classifier, or else its backbone."""
    transformers = library()
    if config.model_type in _BARE_BACKBONES:
        return transformers.MODEL_MAPPING[type(config)]
    found = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found  # The others also have a teacher's head.


def build(name: str, num_classes: int, image_size: ImageSize | None = None) -> nn.Module:
    """Build a network without pretrained weights. It is the same for every `image_size`."""
    config = config_of(name)
    config.num_labels = num_classes
    with silenced():
        network = network_class(config)(config)
    if config.model_type in _BARE_BACKBONES:
        return PooledBackbone(network, num_classes)
    return Classifier(network)


def _config_class(model_type: str) -> Any:
    transformers = library()
    names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    known = sorted({*names, *_BARE_BACKBONES} - {*_UNSUITED})
    if model_type not in known:
        raise ModelError(
            f"The model type {model_type!r} is no image classifier or backbone that ringdance "
            f"takes from transformers.\nUse a model of one of these types: {', '.join(known)}."
        )
    return transformers.CONFIG_MAPPING[model_type]


def _describing_keys(defaults: Mapping[str, Any]) -> set[str]:
    """The entries that describe a network. Others can make the library fetch and run code."""
    general = {*library().PreTrainedConfig().to_dict(), *_OF_OUTPUTS}
    return {key for key in defaults if key not in general and not key.startswith("_")}


def _changes(entries: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key in sorted(_describing_keys(defaults) & entries.keys()):
        value, default = entries[key], defaults[key]
        if isinstance(value, dict) and isinstance(default, dict):
            value, default = _changes(value, default), {}
        if isinstance(value, list) and isinstance(default, tuple):
            default = list(default)
        if value != default:
            changes[key] = value
    return changes


def _refuse_unknown(entries: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    known = _describing_keys(defaults)
    for key, value in entries.items():
        if key not in known:
            raise ValueError(f"its configuration has no entry {key}")
        if isinstance(value, dict):
            _refuse_unknown(value, defaults[key] or {})

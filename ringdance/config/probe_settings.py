"""The settings that --probe only has no use for, because it takes no steps by gradient descent."""

from ringdance.config.data_settings import AugmentationSettings
from ringdance.config.settings import (
    AverageSettings,
    Derivation,
    EmbeddingSettings,
    OptimizerSettings,
    Options,
    Overrides,
    ScheduleSettings,
    Settings,
    StrategySettings,
    flag,
)
from ringdance.utils import UserError

_GROUPS = (
    EmbeddingSettings,
    AugmentationSettings,
    ScheduleSettings,
    OptimizerSettings,
    StrategySettings,
    AverageSettings,
    Derivation,
)
_OF_TRAINING = (
    *(name for group in _GROUPS for name in group.model_fields),
    *("epochs", "patience", "batch_size", "global_batch_size", "label_smoothing", "clip_grad_norm"),
    *("crop_padding", "flip", "drop_path", "tune_blocks", "tta", "tta_fraction", "val_every"),
    *("sync_bn", "ghost_batch_size", "compile"),
)
_LOSSES = ("cross_entropy", "binary_cross_entropy")


def idle_under_probe(typed: Overrides) -> list[str]:
    """Name the typed settings that ask for more than a probe does."""
    idle = [name for name in _OF_TRAINING if name in typed and typed[name] != _neutral(name)]
    if typed.get("loss", _LOSSES[0]) not in _LOSSES:
        idle.append("loss")
    return idle


def _neutral(name: str) -> object:
    return Options.model_fields[name].default


def probe_values(wanted: Overrides, typed: Overrides) -> Overrides:
    """Return the neutral values that replace a recipe's under --probe only. Refuse typed ones."""
    if wanted.get("recipe") == "probe" and wanted.get("probe") != "only":
        raise UserError(
            f"--recipe probe has no settings for the training that --probe {wanted['probe']} asks "
            "for.\nUse --recipe finetune with it."
        )
    if wanted.get("probe") != "only":
        return {}
    idle = idle_under_probe(typed)
    if idle:
        raise UserError(
            f"{flag(idle[0])} has no effect on a probe, which fits the classifier once by logistic "
            "regression.\nLeave it out. To train a probe further, start a new run with --recipe "
            "finetune --weights RUN."
        )
    stored = {name: _neutral(name) for name in _OF_TRAINING if name in Settings.model_fields}
    return stored | {"compile_on_gpu": False}

"""Keeping the settings with which a finished run was trained."""

from ringdance.config.data_settings import AugmentationSettings
from ringdance.config.resolve import Resolved, may_be_one_part
from ringdance.config.settings import (
    AverageSettings,
    OptimizerSettings,
    ScheduleSettings,
    StrategySettings,
    flag,
)

_GROUPS = (
    AugmentationSettings,
    AverageSettings,
    OptimizerSettings,
    ScheduleSettings,
    StrategySettings,
)
_ONLY_FOR_STEPS = (
    *(name for group in _GROUPS for name in group.model_fields),
    *("loss", "label_smoothing", "clip_grad_norm", "crop_padding", "padding_mode", "flip"),
)


def without_unused_changes(stored: Resolved, changed: Resolved) -> tuple[Resolved, list[str]]:
    """Undo the changes that only a further step would use. Returns the result, and their flags.

    Otherwise the run's files would credit its scores to settings that never trained it.
    """
    undone = {}
    for name in _ONLY_FOR_STEPS:
        before, after = getattr(stored.settings, name), getattr(changed.settings, name)
        if before != after and not may_be_one_part(name, before, after):
            undone[name] = before
    if not undone:
        return changed, []
    flags = [flag(name) for name in undone]
    notes = [note for note in changed.notes if note.split()[0] not in flags]
    settings = changed.settings.model_copy(update=undone)
    return Resolved(settings, stored.rate_rule, stored.derivation, notes), flags

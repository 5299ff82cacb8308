"""Comparing runs: which settings differ, and which runs repeat one another with other seeds.

It imports no torch. The schema takes a moment to import, so it is used only where it is needed.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ringdance.runs.best_scores import best_metric_of
from ringdance.runs.records import Record, RunRecords, setting_text
from ringdance.utils import UserError

Columns = dict[str, list[Any]]
"""Settings by name, each with one value for every run. None stands for a value that is not set."""

# These change neither the weights nor the scores.
_BOOKKEEPING = ("format_version", "log_every", "val_batch_size", "wandb", "wandb_project")
# A setting that ringdance fills in, and the settings that it is filled in from.
_FILLED_FROM = {
    "data": ("dataset",),
    "num_classes": ("dataset", "data", "train_dir", "labels", "label_column", "ignore_labels"),
    "val_resize": ("resize_mode",),
    "loss": ("multi_label",),
    "pixel_range": ("data", "train_dir", "labels", "seed", "split_seed"),
    "stem": ("image_size", "image_width"),
    "batch_size": ("global_batch_size",),
    "warmup_start_factor": ("global_batch_size",),
    "mean": ("weights",),
    "std": ("weights",),
}
# A recipe's other settings are fitted to these: its warm-up to the epochs, for example.
_FITTED_TO = ("epochs", "image_size", "resize_mode")
_PATHS = ("data", "train_dir", "val_dir", "val_labels", "test_dir", "labels", "weights")


def setting_columns(runs: Sequence[RunRecords]) -> Columns:
    """Return every setting that any of the runs has.

    A run that is older than a setting has worked as its default does, and gets that.
    """
    names = dict.fromkeys(name for run in runs for name in run.settings)
    stored = [run.settings for run in runs]
    if any(settings and len(settings) < len(names) for settings in stored):
        defaults = _defaults()
        stored = [defaults | settings if settings else {} for settings in stored]
    columns = {name: [settings.get(name) for settings in stored] for name in names}
    if "best_metric" in columns:  # An older run has none, and has gone by its top-1.
        columns["best_metric"] = [best_metric_of(run) if run.settings else None for run in runs]
    return columns


def differing_columns(runs: Sequence[RunRecords]) -> Columns:
    """Return the settings that differ between the runs, apart from those of logging."""
    differing = {}
    for name, values in setting_columns(runs).items():
        known = {repr(value) for run, value in zip(runs, values, strict=True) if run.settings}
        if len(known) > 1 and name not in _BOOKKEEPING:
            differing[name] = values
    return differing


def chosen_columns(runs: Sequence[RunRecords]) -> Columns:
    """Return the settings that differ, without those that merely follow from another one."""
    differing = differing_columns(runs)
    following = _following_from_recipes(runs, differing)
    for name in differing.keys() & _FILLED_FROM.keys():
        causes = [differing[cause] for cause in _FILLED_FROM[name] if cause in differing]
        if causes and _is_function_of(differing[name], causes):
            following.add(name)
    return {name: values for name, values in differing.items() if name not in following}


def short_texts(name: str, values: Sequence[Any]) -> list[str]:
    """Write one setting's values for a reader: six digits, and paths without their common start."""
    texts = [_short_text(value) for value in values]
    paths = {text for text in texts if os.path.isabs(text)}
    if name not in _PATHS or len(paths) < 2:
        return texts
    common = os.path.commonpath([os.path.dirname(path) for path in paths]) + os.sep
    return [text.removeprefix(common) for text in texts]


def seed_groups(runs: Sequence[RunRecords]) -> list[list[int]]:
    """Sort the runs' indices into groups whose settings differ only in the seed.

    Runs that have the same seed as well each stay alone. They are copies, or they differ in
    something that no setting shows, such as the arguments of a user's network.
    """
    differing = differing_columns(runs)
    # The range is measured on the training images, which the seed may have drawn.
    ranges = differing.pop("pixel_range", None)
    if ranges and not ("seed" in differing and _is_function_of(ranges, list(differing.values()))):
        differing["pixel_range"] = ranges
    differing.pop("seed", None)
    variants = [repr([values[i] for values in differing.values()]) for i in range(len(runs))]
    seeds = [repr(run.settings.get("seed")) for run in runs]
    repeats = Counter(zip(variants, seeds, strict=True))
    groups: dict[str | int, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        if "seed" in run.settings and repeats[variants[index], seeds[index]] == 1:
            groups[variants[index]].append(index)
        else:
            groups[index].append(index)
    return list(groups.values())


def _short_text(value: Any) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, float):
        return f"{value:g}"
    return setting_text(value)


def _is_function_of(values: list[Any], causes: list[list[Any]]) -> bool:
    """Whether runs that agree in all the `causes` also agree in `values`."""
    distinct_causes = {repr(row) for row in zip(*causes, strict=True)}
    distinct_pairs = {repr(row) for row in zip(values, *causes, strict=True)}
    return len(distinct_causes) == len(distinct_pairs)


def _following_from_recipes(runs: Sequence[RunRecords], differing: Columns) -> set[str]:
    """Name the differing settings that every run has just as its recipe gives them."""
    if not differing.keys() & {"recipe", *_FITTED_TO}:
        return set()
    following = differing.keys() - {"recipe"}
    given_by_choice: dict[str, Record] = {}
    for index, run in enumerate(runs):
        if not run.settings:
            continue
        choice = {n: run.settings[n] for n in ("recipe", *_FITTED_TO) if n in run.settings}
        if repr(choice) not in given_by_choice:
            given_by_choice[repr(choice)] = _given_by_recipe(choice)
        given = given_by_choice[repr(choice)]
        following = {
            name
            for name in following
            if name in given and _as_stored(given[name]) == differing[name][index]
        }
    return following


def _given_by_recipe(choice: Record) -> Record:
    """Return the settings of a run for which nothing but this recipe, length and size was typed."""
    from ringdance.config.checking import check_layer
    from ringdance.config.files import read_recipe
    from ringdance.config.recipe_fit import Hints, scaled_recipe

    try:
        typed = check_layer(choice)
        fitted = scaled_recipe(typed, Hints())
        published = _defaults() | read_recipe(fitted["recipe"])
    except UserError:  # Someone has edited config.toml, or this release lacks its recipe.
        return {}
    return published | fitted | {name: published[name] for name in _FITTED_TO}


def _defaults() -> Record:
    from ringdance.config.settings import Settings

    return {name: _as_stored(field.default) for name, field in Settings.model_fields.items()}


def _as_stored(value: Any) -> Any:
    """TOML gives the schema's tuples back as lists."""
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    return value

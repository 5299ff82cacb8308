"""Checks settings against the schema, and explains what is wrong in the user's terms."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from ringdance.config.frames import with_separate_sides
from ringdance.config.ranges import MOST_AMOUNT, MOST_COUNT, MOST_FACTOR, quoted
from ringdance.config.schema import Overrides, SettingsGroup, range_of
from ringdance.config.settings import Options, Settings, flag, pick
from ringdance.utils import UserError, did_you_mean, printable

AnyGroup = TypeVar("AnyGroup", bound=SettingsGroup)

# A checkpoint and a run's config.toml have all settings. A user's own file hardly has all of these.
_IN_EVERY_STORED_RUN = {"recipe", "stem", "num_classes", "global_batch_size", "wandb_project"}
_LONGEST_KEY_SHOWN = 120
# The keys of both tables are pydantic's types of error.
_NUMBER_WANTED = {
    "greater_than": "a number",
    "greater_than_equal": "a number",
    "less_than": "a number",
    "less_than_equal": "a number",
    "float_parsing": "a number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "int_from_float": "an integer",
    "int_parsing": "an integer",
    "int_parsing_size": "an integer",
    "int_type": "an integer",
}
_PROBLEMS = {
    "missing": "it has the wrong form",
    "too_long": "it has the wrong form",
    "tuple_type": "it has the wrong form",
    "string_pattern_mismatch": "it has the wrong form",
    "string_too_short": "it is empty",
    "string_unicode": "it has bytes that are not UTF-8, and settings are stored as UTF-8",
}


def check_layer(layer: Mapping[str, Any], file: str | None = None) -> Overrides:
    """Check the settings from one source, and return them converted to their types.

    A `UserError` names the key in `file`, or the flag if the settings came from no file.
    """
    if file:
        file = printable(file)
    if file and layer.keys() >= _IN_EVERY_STORED_RUN:
        layer = _cut_to_bounds(layer)
    layer = with_separate_sides(layer, file)
    try:
        options = Options.model_validate(layer)
    except ValidationError as error:
        raise UserError(_explain(error.errors()[0], layer, file)) from None
    if {"peak_lr", "base_lr"} <= layer.keys():
        both = "--lr and --base-lr were both given"
        if file:
            both = f"{file} sets both lr and base_lr"
        raise UserError(
            f"{both}.\nKeep one: --lr is the peak as typed, --base-lr is multiplied by the ranks."
        )
    return options.model_dump(exclude_unset=True)


def check_derived(group: type[AnyGroup], layer: Mapping[str, Any]) -> AnyGroup:
    """Build `group` from values that were computed from valid settings, and may be out of range."""
    try:
        return group.model_validate(layer)
    except ValidationError as error:
        cause = _cause(error.errors()[0], layer, None)
    raise UserError(
        f"{cause}\nThat value follows from the other settings. Give it yourself, or change them."
    )


def _cut_to_bounds(stored: Mapping[str, Any]) -> Overrides:
    """Lower a stored run's numbers to the three general bounds, which it may predate.

    A number above them acts as the bound does: the event never comes, or the run diverges.
    """
    layer = dict(stored)
    for name, value in pick(stored, Settings).items():
        if _at_most(value, MOST_COUNT) == value:  # As nearly always, and finding a range is slow.
            continue
        allowed = range_of(Settings.model_fields[name])
        if allowed and allowed.highest in (MOST_COUNT, MOST_FACTOR, MOST_AMOUNT):
            layer[name] = _at_most(value, allowed.highest)
    return layer


def _at_most(value: Any, highest: float, depth: int = 2) -> Any:
    """Limit a number, or the numbers in a list. `depth` is that of the schema's deepest list."""
    if isinstance(value, list | tuple) and depth:
        return type(value)(_at_most(item, highest, depth - 1) for item in value)
    if isinstance(value, int | float) and highest < value < math.inf:
        return highest
    return value


def _explain(error: Mapping[str, Any], layer: Mapping[str, Any], file: str | None) -> str:
    """Turn pydantic's error into a message with a cause and a remedy."""
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][0])
        shown = printable(key[:_LONGEST_KEY_SHOWN])
        if isinstance(layer[key], dict):
            return f"{file} has a table [{shown}].\nSettings are flat: remove that line."
        remedy = did_you_mean(key, Options.model_fields) or " The keys are the flags in --help."
        return f"{file} has the unknown key {shown}.\n{remedy.strip()}"
    name = str(error["loc"][0])
    remedy = f"Correct it. The help for {flag(name)} says: {Options.model_fields[name].description}"
    if error["type"] == "string_unicode":
        remedy = "Rename the file or folder that has these bytes, which may be the working folder."
    return f"{_cause(error, layer, file)}\n{remedy}"


def _cause(error: Mapping[str, Any], layer: Mapping[str, Any], file: str | None) -> str:
    name, kind = str(error["loc"][0]), error["type"]
    allowed = range_of(Options.model_fields[name])
    if kind in _NUMBER_WANTED:
        subject = "each item" if len(error["loc"]) > 1 else "it"
        problem = f"{subject} must be {_NUMBER_WANTED[kind]} {allowed}"
    else:
        said = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        problem = _PROBLEMS.get(kind, said)
    where = f"{name} in {file}" if file else flag(name)
    return f"{where} cannot be {quoted(layer[name])}: {problem}."

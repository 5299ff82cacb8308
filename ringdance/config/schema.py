"""The building blocks of the settings: the types of values, `setting` and `SettingsGroup`."""

import csv
import math
import os
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ringdance.config.ranges import MOST_AMOUNT, MOST_COUNT, MOST_FACTOR, Range

Overrides = dict[str, Any]
"""The settings that one source gave, such as the flags or a TOML file, by name."""

# Every number has two bounds. A factor is used in arithmetic on tensors, so it must fit a float32.
# An amount, such as epochs or seconds, is not.
Count = Annotated[int, Field(ge=0, le=MOST_COUNT)]
PositiveCount = Annotated[int, Field(ge=1, le=MOST_COUNT)]
Factor = Annotated[float, Field(ge=0, le=MOST_FACTOR)]
PositiveFactor = Annotated[float, Field(gt=0, le=MOST_FACTOR)]
Amount = Annotated[float, Field(ge=0, le=MOST_AMOUNT)]
PositiveAmount = Annotated[float, Field(gt=0, le=MOST_AMOUNT)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]

_MOST_TEXT_LENGTH = 4096  # The longest path on Linux.


def setting(
    default: Any,
    help: str,
    *aliases: str,
    fixed: bool = False,
    reads_as: Literal["path", "list", "names", "pairs"] | None = None,
    repeatable: bool = False,
    per_host: bool = False,
    metavar: str | None = None,
) -> Any:
    """Declare a setting, as a field of a `SettingsGroup`.

    Args:
        default: The value where neither the user nor the recipe gives one.
        help: What the setting does, in whole sentences. `--help`, docs/settings.md and the error
            for a bad value show it.
        aliases: More flags for it, such as "-b".
        fixed: It cannot change when a run is resumed.
        reads_as: How a value that is given as text is read. In a path, ~ is expanded. A list is
            split at commas and spaces, and names at commas alone. Pairs are a list whose items are
            split at colons.
        repeatable: The flag of this list may be given several times, and each adds to it.
        per_host: The ranks of one job may be started with different values. Rank 0's is used.
        metavar: The word that stands for the value in `--help`.
    """
    extra: dict[str, Any] = {
        "aliases": list(aliases),
        "fixed": fixed,
        "reads_as": reads_as,
        "repeatable": repeatable,
        "per_host": per_host,
        "metavar": metavar,
    }
    return Field(default, description=help, json_schema_extra=extra)


def traits(field: FieldInfo) -> dict[str, Any]:
    """Return the traits that `setting` gave to a field, such as `fixed`, by name."""
    assert isinstance(field.json_schema_extra, dict)
    return field.json_schema_extra


def range_of(field: FieldInfo) -> Range | None:
    """Return the range of a numeric setting, or of each number in its list, or else None."""
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    return next(_ranges_in(schema), None)


def _ranges_in(schema: dict[str, Any]) -> Iterator[Range]:
    if schema.get("type") in ("integer", "number"):
        yield Range(
            lowest=schema.get("minimum", schema.get("exclusiveMinimum", -math.inf)),
            highest=schema.get("maximum", schema.get("exclusiveMaximum", math.inf)),
            includes_lowest="minimum" in schema,
            includes_highest="maximum" in schema,
        )
    for inner in (*schema.get("anyOf", ()), *schema.get("prefixItems", ())):
        yield from _ranges_in(inner)
    if "items" in schema:
        yield from _ranges_in(schema["items"])


def split_at_commas(text: str) -> list[str]:
    """Split a list that was given as text. Spaces separate its items too."""
    return text.replace(",", " ").split()


def split_names(text: str) -> list[str]:
    """Split a list of names, which may hold spaces. Double quotes keep a comma within a name."""
    cells = next(csv.reader(text.splitlines(), skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _check_text(text: str, field: FieldInfo) -> None:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    if len(text) > _MOST_TEXT_LENGTH and range_of(field) is None:
        raise ValueError(f"it is longer than {_MOST_TEXT_LENGTH:,} characters")


class SettingsGroup(BaseModel):
    """Holds related settings, frozen and validated. `heading` is their title in `--help`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    heading: ClassVar[str]

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("it is not a switch, so it cannot be true or false")
        if not isinstance(value, str):
            return value
        _check_text(value, field)
        reads_as = traits(field)["reads_as"]
        if reads_as == "path":
            return os.path.expanduser(value)  # No shell does it in TOML or after --flag=.
        if reads_as == "list":
            return split_at_commas(value)
        if reads_as == "names":
            return split_names(value)
        if reads_as == "pairs":
            return [item.split(":") for item in split_at_commas(value)]
        return value

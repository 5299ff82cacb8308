"""What the groups of settings are made of."""

import math
import os
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ringdance.config.ranges import MOST_AMOUNT, MOST_COUNT, MOST_FACTOR, Range

Overrides = dict[str, Any]
"""Some settings by name, as one source gave them."""

# Every number has two bounds. A factor reaches the weights' arithmetic, and an amount does not.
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
_PATHS = ("data", "train_dir", "val_dir", "val_labels", "weights", "out", "resume", "preload")
_LISTS = {"lr_milestones", "lr_knots", "mean", "std", "growth_epochs"}
_LISTS |= {"metrics", "plugin", "callbacks"}


def setting(default: Any, help: str, *aliases: str, fixed: bool = False) -> Any:
    """`aliases` are further flags. A `fixed` setting cannot change once its run has begun."""
    extra: dict[str, Any] = {"aliases": list(aliases), "fixed": fixed}
    return Field(default, description=help, json_schema_extra=extra)


def traits(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict)
    return field.json_schema_extra


def range_of(field: FieldInfo) -> Range | None:
    """The range of a setting's number, or of each number in its list. None if it has none."""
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


def _check_text(text: str, field: FieldInfo) -> None:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    if len(text) > _MOST_TEXT_LENGTH and range_of(field) is None:
        raise ValueError(f"it is longer than {_MOST_TEXT_LENGTH:,} characters")


class SettingsGroup(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("it is not a switch, so it cannot be true or false")
        if isinstance(value, str):
            _check_text(value, cls.model_fields[name])
        if name in _PATHS and isinstance(value, str):
            return os.path.expanduser(value)  # No shell does it in TOML or after --flag=.
        if name in _LISTS and isinstance(value, str):
            items = value.replace(",", " ").split()
            return [item.split(":") for item in items] if name == "lr_knots" else items
        return value

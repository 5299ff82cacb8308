"""What the groups of settings are made of."""

import os
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

Layer = dict[str, Any]
"""Some settings by name, as one source gave them."""

BelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]

_PATHS = ("data", "train_dir", "val_dir", "val_labels", "weights", "out", "resume", "preload")
_LISTS = ("lr_milestones", "lr_knots", "mean", "std", "growth_epochs")


def setting(default: Any, help: str, *aliases: str, fixed: bool = False) -> Any:
    """`aliases` are further flags. A `fixed` setting cannot change once its run has begun."""
    extra: dict[str, Any] = {"aliases": list(aliases), "fixed": fixed}
    return Field(default, description=help, json_schema_extra=extra)


def traits(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict)
    return field.json_schema_extra


class SettingsGroup(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("it is not a switch, so it cannot be true or false")
        if name in _PATHS and isinstance(value, str):
            return os.path.expanduser(value)  # No shell does it in TOML or after --flag=.
        if name in _LISTS and isinstance(value, str):
            items = value.replace(",", " ").split()
            return [item.split(":") for item in items] if name == "lr_knots" else items
        return value

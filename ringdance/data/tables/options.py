"""What a user has said about a table of labels."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class TableOptions:
    """Each field is the setting of that name. A column is named by its header or its number."""

    labels: Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    ignore_labels: tuple[str, ...] = ()
    label_separator: str | None = None
    multi_label: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Take those of `values` that are settings of a table. None stands for the default."""
        names = [field.name for field in fields(cls)]
        given = {name: values[name] for name in names if values.get(name) is not None}
        given["labels"] = Path(given["labels"]) if given.get("labels") else None
        given["ignore_labels"] = tuple(given.get("ignore_labels", ()))
        return cls(**given)

    @property
    def ignores_splits(self) -> bool:
        """Whether --split-column none asks for drawn splits."""
        return (self.split_column or "").lower() == "none"

    @property
    def typed_flags(self) -> list[str]:
        """The flags that have been given and that only a table can serve."""
        names = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return [f"--{name.replace('_', '-')}" for name in names if name != "multi_label"]

    @property
    def typed_columns(self) -> list[str]:
        """The headers and numbers that the flags name."""
        columns = (self.image_column, self.label_column, self.group_column, self.split_column)
        return [column for column in columns if column]

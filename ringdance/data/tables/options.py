"""What a user has said about a table of labels."""

from dataclasses import dataclass
from pathlib import Path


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

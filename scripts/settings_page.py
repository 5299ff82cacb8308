"""Prints docs/settings.md from the schema: python scripts/settings_page.py > docs/settings.md"""

from typing import Any

from pydantic.fields import FieldInfo

from ringdance.config.command_options import TIME_LIMIT_SECONDS
from ringdance.config.flags import choices_of
from ringdance.config.schema import range_of, traits
from ringdance.config.settings import GROUPS, flags_of

_OPENING = """\
# Settings

<!-- Made by scripts/settings_page.py. Change the schema, not this page. -->

This page lists every setting of the trainer. Flags override `--config` files, which override the
stored settings of a resumed run, which override the recipe. `--config FILE` may be repeated, and
later files override earlier ones.

Flags cannot be abbreviated, and each switch has a `--no-` form that turns it off. A TOML file uses
the same names as keys, without tables. Paths in it are relative to the working folder:

```toml
recipe = "cifar-quick"
epochs = 10
label_smoothing = 0.1
```

The defaults below apply only to settings that the recipe leaves out. `ringdance recipes NAME`
prints a recipe, and `--dry-run` prints the settings that a command will use. A setting marked with
\\* cannot change when a run is resumed.

A number outside its range is an error, and so are `nan` and `inf`. The range of a list applies to
each of its items. A size within its range is still an error if it cannot fit in the free memory.
Text may have at most 4,096 characters, and must be UTF-8 without NUL characters. That includes the
whole path to the data."""


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if default in (None, ()):
        return ""
    if isinstance(default, float):
        return f"{default:g}"
    return str(default)


def _range(name: str, field: FieldInfo) -> str:
    if name == "time_limit":
        return f"{TIME_LIMIT_SECONDS} seconds"
    return str(range_of(field) or "").removeprefix("from ")


def _row(name: str, field: FieldInfo) -> str:
    spellings = ["DATA"] if name == "data" else flags_of(name)
    flags = ", ".join(f"`{spelling}`" for spelling in spellings)
    if traits(field)["fixed"]:
        flags += " *"
    values = ", ".join(f"`{choice}`" for choice in choices_of(field)) or _range(name, field)
    meaning = str(field.description).replace("<", "&lt;")
    return f"| {flags} | {_shown(field.default)} | {values} | {meaning} |"


def page() -> str:
    """Return the page as Markdown, with one table for each group of settings."""
    lines = [_OPENING]
    for group in GROUPS:
        lines += ["", f"## {group.heading}", "", str(group.__doc__), ""]
        lines += ["| Flag | Default | Values | Meaning |", "|---|---|---|---|"]
        lines += [_row(name, field) for name, field in group.model_fields.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())

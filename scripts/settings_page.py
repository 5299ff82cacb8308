"""Prints docs/settings.md from the schema: python scripts/settings_page.py > docs/settings.md"""

from typing import Any

from pydantic.fields import FieldInfo

from ringdance.config.flags import choices_of
from ringdance.config.schema import range_of, traits
from ringdance.config.settings import GROUPS, TIME_LIMIT_SECONDS, flags_of

_OPENING = """\
# Settings

<!-- Made by scripts/settings_page.py. Change the schema, not this page. -->

Later sources win: the recipe, the stored run, `--config FILE` (repeatable), flags. Flags cannot be
abbreviated, and each switch has a `--no-` form. A TOML file has the same names as flat keys, and
paths in it are relative to the working folder:

```toml
recipe = "cifar-quick"
epochs = 10
label_smoothing = 0.1
```

The defaults below hold where the recipe is silent. `ringdance recipes NAME` prints a recipe, and
`--dry-run` all that a command resolves to. A setting marked * cannot change when a run resumes.

A number outside its range is refused, and so are `nan` and `inf`. The range of a list holds for
each of its items. Sizes within the range are still refused if they cannot fit in the free memory.
Text has at most 4,096 characters, and must be UTF-8 without NUL. That includes the whole path to
the data."""


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return (
        ""
        if default in (None, ())
        else f"{default:g}"
        if isinstance(default, float)
        else str(default)
    )


def _range(name: str, field: FieldInfo) -> str:
    if name == "time_limit":
        return f"{TIME_LIMIT_SECONDS} seconds"
    return str(range_of(field) or "").removeprefix("from ")


def page() -> str:
    lines = [_OPENING]
    for group in GROUPS:
        title = str(group.__doc__)
        lines += [
            "",
            f"## {title[0].upper()}{title[1:]}",
            "",
            "| Flag | Default | Range | Meaning |",
            "|---|---|---|---|",
        ]
        for name, field in group.model_fields.items():
            flags = ", ".join(
                f"`{flag}`" for flag in (["DATA"] if name == "data" else flags_of(name))
            )
            choices = ", ".join(f"`{choice}`" for choice in choices_of(field))
            meaning = str(field.description).replace("<", "&lt;")
            mark = " *" if traits(field)["fixed"] else ""
            about = f"{choices}: {meaning}" if choices else meaning
            cells = (f"{flags}{mark}", _shown(field.default), _range(name, field), about)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())

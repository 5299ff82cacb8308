"""Prints docs/settings.md from the schema: python scripts/settings_page.py > docs/settings.md"""

from typing import Any

from ringdance.training.flags import choices_of
from ringdance.training.schema import traits
from ringdance.training.settings import GROUPS, flags_of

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
`--dry-run` all that a command resolves to. A setting marked * cannot change when a run resumes."""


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


def page() -> str:
    lines = [_OPENING]
    for group in GROUPS:
        title = str(group.__doc__)
        lines += [
            "",
            f"## {title[0].upper()}{title[1:]}",
            "",
            "| Flag | Default | Meaning |",
            "|---|---|---|",
        ]
        for name, field in group.model_fields.items():
            flags = ", ".join(
                f"`{flag}`" for flag in (["DATA"] if name == "data" else flags_of(name))
            )
            choices = ", ".join(f"`{choice}`" for choice in choices_of(field))
            meaning = str(field.description).replace("<", "&lt;")
            mark = " *" if traits(field)["fixed"] else ""
            about = f"{choices}: {meaning}" if choices else meaning
            lines.append(f"| {flags}{mark} | {_shown(field.default)} | {about} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())

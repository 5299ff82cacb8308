"""Settings as TOML: users' files, the shipped recipes, and a run's config.toml."""

import io
import tomllib
from importlib import resources
from pathlib import Path

import tomli_w

from ringdance.config.checking import check_layer
from ringdance.config.settings import GROUPS, Options, Overrides, Settings, flags_of
from ringdance.disk import limits
from ringdance.disk.reading import cannot_read, parse_toml, read_file
from ringdance.utils import UserError, decode_text, did_you_mean

FORMAT_VERSION = 1
_RECIPES = resources.files("ringdance.recipes")


def _key(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


SETTING_OF_KEY = {
    _key(flag): name
    for name in Options.model_fields
    for flag in flags_of(name)
    if flag.startswith("--")
}
"""The setting behind each spelling, such as peak_lr behind lr."""


def read_config(path: Path) -> Overrides:
    """Read and check the settings in a user's TOML file."""
    try:
        content = read_file(path, limits.CONFIG_FILE, allow_pipe=True)
        return _parse(decode_text(content), str(path))
    except OSError as error:
        raise UserError(f"--config {cannot_read(error, path, 'Name a TOML file.')}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text.\nSave it again as UTF-8.") from error


def _parse(text: str, file: str) -> Overrides:
    text = io.StringIO(text, newline=None).read()  # This turns every kind of line end into "\n".
    try:
        entries = parse_toml(text, file)
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{file} is not valid TOML: {error}.\n"
            "Write one key = value on each line, with a decimal point in numbers, and text and "
            "paths in straight single quotes."
        ) from error
    version = entries.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise UserError(
            f"{file} has format_version {version!r}, and this ringdance reads {FORMAT_VERSION}.\n"
            "Update ringdance."
        )
    layer: Overrides = {}
    for spelling, value in entries.items():
        name = SETTING_OF_KEY.get(_key(spelling), spelling)
        if name in layer:
            raise UserError(f"{file} sets {name} twice, once as {spelling}.\nRemove one of them.")
        layer[name] = value
    return check_layer(layer, file)


def recipe_names() -> list[str]:
    """Return the names of the recipes that come with ringdance, in alphabetical order."""
    files = (entry.name for entry in _RECIPES.iterdir())
    return sorted(name.removesuffix(".toml") for name in files if name.endswith(".toml"))


def read_recipe(name: str) -> Overrides:
    """Read and check the settings of a recipe."""
    return _parse(recipe_text(name), f"the recipe {name}")


def read_typed_recipe(typed: Overrides) -> Overrides:
    """Read the recipe that the user has named. Without one, there are no settings."""
    return read_recipe(typed["recipe"]) if "recipe" in typed else {}


def recipe_text(name: str) -> str:
    """Return a recipe's TOML file as text, with its comments."""
    known = recipe_names()
    if name not in known:
        raise UserError(
            f"There is no recipe {name}.{did_you_mean(name, known)}\n"
            f"The recipes are {', '.join(known)}. Give a file of your own with --config."
        )
    return (_RECIPES / f"{name}.toml").read_text("utf-8")


def format_config(settings: Settings) -> str:
    """Return the settings as TOML that repeats the run when it is given to --config."""
    values = settings.model_dump(exclude_none=True)
    sections = [f"format_version = {FORMAT_VERSION}\n"]
    for group in GROUPS:
        entries = {name: values[name] for name in group.model_fields if name in values}
        if entries:
            sections.append(f"# {group.heading}\n{tomli_w.dumps(entries)}")
    return "\n".join(sections)

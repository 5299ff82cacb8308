"""List the recipes, or print one as TOML that --config takes."""

import argparse

from ringdance.utils import say

EXAMPLES = "  ringdance recipes finetune > mine.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")


def run(options: argparse.Namespace) -> int:
    from ringdance.config.files import read_recipe, recipe_names, recipe_text

    if options.name:
        # Settings that it leaves out would otherwise come from the default recipe.
        say(f'{recipe_text(options.name)}\nrecipe = "{options.name}"')
        return 0
    names = recipe_names()
    width = max(map(len, names))
    for name in names:
        recipe, about = read_recipe(name), recipe_text(name).partition("\n")[0].removeprefix("# ")
        say(f"{name:<{width}}  {recipe['arch']}, {recipe['epochs']} epochs\n{'':<{width}}  {about}")
    return 0

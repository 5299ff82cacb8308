"""List the recipes, or print one as a TOML file to edit and pass to --config."""

import argparse

from ringdance.utils import say

EXAMPLES = "  ringdance recipes finetune > mine.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ringdance recipes`."""
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="The recipe to print. Without it, all recipes are listed.",
    )


def run(options: argparse.Namespace) -> int:
    """Print the list or the named recipe, and return the exit code."""
    from ringdance.config.files import read_recipe, recipe_names, recipe_text

    if options.name:
        # The recipe's name is added, or the settings that it leaves out would come
        # from the default recipe.
        say(f'{recipe_text(options.name)}\nrecipe = "{options.name}"')
        return 0
    names = recipe_names()
    width = max(map(len, names))
    for name in names:
        recipe = read_recipe(name)
        opening_comment = recipe_text(name).partition("\n")[0]
        summary = recipe.get("weights") or f"{recipe['arch']}, {recipe['epochs']} epochs"
        say(f"{name:<{width}}  {summary}")
        say(f"{'':<{width}}  {opening_comment.removeprefix('# ')}")
    return 0

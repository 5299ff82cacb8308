"""List networks with their parameters and multiply-adds."""

import argparse
import fnmatch

from ringdance.registry.plugins import is_reference
from ringdance.utils import UserError, say

# Pixels and classes: CIFAR-10's and ImageNet's.
_INPUTS = ((32, 10), (224, 1000))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="NAME",
        help="List the networks with these names or patterns, such as resnet50, 'vit_*' or "
        "'timm:convnext_t*'. The default is the whole zoo.",
    )
    parser.add_argument("--names", action="store_true", help="Print the names alone.")


def run(options: argparse.Namespace) -> int:
    """Print the list, and return the exit code."""
    from ringdance import models

    try:
        matches = [name for pattern in options.patterns for name in _matching(pattern)]
    except models.ModelError as error:
        raise UserError(str(error)) from error
    names = list(dict.fromkeys(matches or models.ZOO))
    if options.names:
        say("\n".join(names))
        return 0
    width = max(map(len, ["network", *names]))
    say(" " * width + "".join(f"{f'{size} px, {n} classes':>29}" for size, n in _INPUTS))
    say("network".ljust(width) + _columns("parameters", "multiply-adds") * len(_INPUTS))
    for name in names:
        say(name.ljust(width) + "".join(_counts(name, *sizes) for sizes in _INPUTS))
    if not options.patterns:
        say("\nOther networks work too. `ringdance models --names '*'` adds torchvision's, and")
        say("`ringdance models --names 'timm:*'` lists timm's.")
    return 0


def _matching(pattern: str) -> list[str]:
    from ringdance import models
    from ringdance.models import timm_models, torchvision_models

    if is_reference(pattern):
        raise UserError(
            f"{pattern} is code of your own, and this command lists only built-in networks.\n"
            f"To see its parameters and memory, train with -a {pattern} --dry-run."
        )
    if not set(pattern) & set("*?["):
        models.architecture(pattern)
        return [pattern]
    is_timm = pattern.startswith(timm_models.PREFIX)
    known = timm_models.names() if is_timm else [*models.ZOO, *torchvision_models.names()]
    matches = fnmatch.filter(known, pattern)
    if matches:
        return matches
    raise UserError(f"No network matches {pattern}.\n`ringdance models` lists the names.")


def _counts(name: str, image_size: int, num_classes: int) -> str:
    from ringdance.models import ModelError, count

    try:
        parameters, multiply_adds = count(name, num_classes, image_size)
    except ModelError:  # It does not take images of this size.
        return _columns("-", "-")
    return _columns(f"{parameters:,}", f"{multiply_adds / 1e6:,.1f} M")


def _columns(parameters: str, multiply_adds: str) -> str:
    return f"{parameters:>14}{multiply_adds:>15}"

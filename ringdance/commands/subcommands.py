"""A parser for each module that has `run`, and perhaps `add_arguments` and `EXAMPLES`."""

import argparse
from collections.abc import Mapping
from types import ModuleType


def add_subcommands(
    parser: argparse.ArgumentParser, dest: str, modules: Mapping[str, ModuleType]
) -> None:
    """The innermost chosen module becomes the option `command`."""
    subparsers = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())
    for name, module in modules.items():
        subparser = subparsers.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:\n{module.EXAMPLES}" if hasattr(module, "EXAMPLES") else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(command=module)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)

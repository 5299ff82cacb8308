"""Builds the parsers of subcommands from their modules."""

import argparse
from collections.abc import Mapping
from types import ModuleType


def add_help_flag(parser: argparse.ArgumentParser) -> None:
    """Add -h and --help, described in a whole sentence as the other flags are."""
    parser.add_argument("-h", "--help", action="help", help="Show this help and exit.")


def add_subcommands(
    parser: argparse.ArgumentParser, dest: str, modules: Mapping[str, ModuleType]
) -> None:
    """Add one subcommand to `parser` for each of the `modules`.

    A module has `run`, and may have `add_arguments` and `EXAMPLES`. Its docstring is the
    subcommand's help. In the parsed options, `command` is the innermost module that was chosen.
    """
    subparsers = parser.add_subparsers(dest=dest, required=True, metavar=dest.upper())
    for name, module in modules.items():
        summary = (module.__doc__ or "").partition("\n\n")[0]
        examples = None
        if hasattr(module, "EXAMPLES"):
            examples = f"Examples:\n{module.EXAMPLES}"
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=False,
        )
        add_help_flag(subparser)
        subparser.set_defaults(command=module)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)

"""Check a data set, or pack it into a few large files."""

import argparse

from ringdance.commands import data_check, data_pack

_ACTIONS = {"check": data_check, "pack": data_pack}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, module in _ACTIONS.items():
        about = module.__doc__
        module.add_arguments(
            actions.add_parser(name, help=about, description=about, allow_abbrev=False)
        )


def run(options: argparse.Namespace) -> int:
    return _ACTIONS[options.action].run(options)

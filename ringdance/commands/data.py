"""Check or audit a data set, pack it into a few large files, or draw a batch of it."""

import argparse

from ringdance.commands import data_audit, data_check, data_pack, data_preview
from ringdance.commands.subcommands import add_subcommands

_ACTIONS = {"check": data_check, "audit": data_audit, "pack": data_pack, "preview": data_preview}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the actions check, audit, pack and preview."""
    add_subcommands(parser, "action", _ACTIONS)


def run(options: argparse.Namespace) -> int:
    """Run the chosen action, and return the exit code."""
    return _ACTIONS[options.action].run(options)

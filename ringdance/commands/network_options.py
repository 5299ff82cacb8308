"""The flags by which a tool gets the code of a user's own network."""

import argparse

from ringdance.commands.data_options import path


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare -a and --plugin, since a checkpoint never imports code by itself."""
    parser.add_argument(
        "-a",
        "--arch",
        metavar="MODULE:FACTORY",
        help="If the run trained a network of your own, name the code that makes it.",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="Import this module, which has or registers the run's network. It may be repeated.",
    )


def add_normalisation_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare --mean and --std, which a run on a user's own float tensors may not know."""
    for flag, what in (("--mean", "means"), ("--std", "standard deviations")):
        parser.add_argument(
            flag,
            metavar="R,G,B",
            help=f"If the run trained on your own float tensors, give your transform's {what}.",
        )


def add_data_argument(parser: argparse.ArgumentParser, needed_by: str) -> None:
    """Add --data, for a command that validates the model if it is given the flag `needed_by`."""
    parser.add_argument(
        "--data",
        type=path,
        metavar="DATA",
        help=f"Read the run's data from here for {needed_by}, if it has moved since the run.",
    )

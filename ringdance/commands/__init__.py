"""The `ringdance` command: the tools around a run, one file each."""

import argparse
from collections.abc import Sequence

from ringdance.commands import doctor

_SUBCOMMANDS = {"doctor": doctor}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "ringdance",
        description="Tools around a run. Train with ringdance-train or ringdance-horovod.",
        allow_abbrev=False,
    )
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        subcommands.add_parser(name, help=module.__doc__, description=module.__doc__)
    options = parser.parse_args(arguments)
    return _SUBCOMMANDS[options.subcommand].run(options)

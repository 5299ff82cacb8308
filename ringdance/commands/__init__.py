"""The `ringdance` command: the tools around a run, one file each."""

import argparse
import sys
from collections.abc import Sequence

from ringdance.commands import data, doctor, models
from utils import RunError, say

_SUBCOMMANDS = {"data": data, "doctor": doctor, "models": models}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "ringdance",
        description="Tools around a run. Train with ringdance-train or ringdance-horovod.",
        allow_abbrev=False,
    )
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        about = module.__doc__
        subparser = subcommands.add_parser(name, help=about, description=about, allow_abbrev=False)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)
    options = parser.parse_args(arguments)
    try:
        return _SUBCOMMANDS[options.subcommand].run(options)
    except RunError as error:
        say(f"error: {error}", sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 1

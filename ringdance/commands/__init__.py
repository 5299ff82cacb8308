"""The `ringdance` command: the tools around a run, one file each."""

import argparse
import sys
from collections.abc import Sequence

from ringdance.commands import bench, data, doctor, models
from utils import RunError, say

_SUBCOMMANDS = {"bench": bench, "data": data, "doctor": doctor, "models": models}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "ringdance",
        description="Tools around a run. Train with ringdance-train or ringdance-horovod.",
        allow_abbrev=False,
    )
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        about = module.__doc__
        subparser = subcommands.add_parser(
            name,
            help=about,
            description=about,
            epilog=getattr(module, "EXAMPLES", None),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)
    options, others = parser.parse_known_args(arguments)
    if others and not hasattr(_SUBCOMMANDS[options.subcommand], "TAKES_TRAINER_FLAGS"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.trainer_flags = others
    try:
        return _SUBCOMMANDS[options.subcommand].run(options)
    except RunError as error:
        say(f"error: {error}", sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 1

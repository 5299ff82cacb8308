"""The `ringdance` command: the tools around a run, one file each."""

import argparse
import sys
from collections.abc import Sequence

import ringdance
from ringdance.commands import (
    bench,
    data,
    doctor,
    export,
    install_horovod,
    models,
    predict,
    recipes,
    report,
    runs,
)
from ringdance.commands.subcommands import add_subcommands
from utils import RunError, say

_SUBCOMMANDS = {
    "runs": runs,
    "report": report,
    "predict": predict,
    "export": export,
    "data": data,
    "models": models,
    "recipes": recipes,
    "bench": bench,
    "doctor": doctor,
    "install-horovod": install_horovod,
}
_DESCRIPTION = """\
Tools around a run. Train with ringdance-train or ringdance-horovod.

  ringdance report checkpoints/folder-resnet18
  ringdance predict checkpoints/folder-resnet18 new-photos -o labels.csv
  ringdance export checkpoints/folder-resnet18 -o model.onnx"""


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ringdance",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ringdance {ringdance.__version__}")
    add_subcommands(parser, "subcommand", _SUBCOMMANDS)
    options, others = parser.parse_known_args(arguments)
    if others and not hasattr(options.command, "TAKES_TRAINER_FLAGS"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.trainer_flags = others
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        return _SUBCOMMANDS[options.subcommand].run(options)
    except RunError as error:
        say(f"error: {error}", sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 1

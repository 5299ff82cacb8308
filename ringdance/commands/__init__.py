"""The `ringdance` command: the tools around a run, one file each."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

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
from ringdance.runtime.known_errors import explained
from ringdance.utils import RunError, printable, say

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


class _Parser(argparse.ArgumentParser):
    """Escapes its errors, which quote what was typed or what a shell's * has put in."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(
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
    except KeyboardInterrupt:
        say("Interrupted.", sys.stderr)
        return 1
    except Exception as error:
        failure = _as_message(error)
        if failure is None:
            raise
        say(f"error: {failure}", sys.stderr)
        return failure.exit_code


def _as_message(error: Exception) -> RunError | None:
    """Give an error's cause and remedy. None stands for a bug, whose traceback is of use."""
    if isinstance(error, RunError):
        return error
    known = explained(error)
    if known is None and isinstance(error, OSError):
        return RunError(
            f"The system reports this: {printable(error.strerror or str(error))}.\n"
            "Check the named files and the disks that hold them, then try again."
        )
    return known

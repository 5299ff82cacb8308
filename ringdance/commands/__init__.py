"""The `ringdance` command. Each of its subcommands is one module of this package."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import ringdance
from ringdance.commands import (
    bench,
    data,
    doctor,
    embed,
    export,
    install_horovod,
    launch,
    models,
    predict,
    recipes,
    report,
    runs,
)
from ringdance.commands.subcommands import add_help_flag, add_subcommands
from ringdance.config.ranges import command_words
from ringdance.runtime.known_errors import explained
from ringdance.utils import RunError, printable, say

_SUBCOMMANDS = {
    "runs": runs,
    "report": report,
    "predict": predict,
    "embed": embed,
    "export": export,
    "data": data,
    "models": models,
    "recipes": recipes,
    "launch": launch,
    "bench": bench,
    "doctor": doctor,
    "install-horovod": install_horovod,
}
_DESCRIPTION = """\
Inspect and use trained runs, prepare data, and check an installation. To train, use
ringdance-train, ringdance-horovod or `ringdance launch`. `ringdance SUBCOMMAND --help` explains
each tool.

Examples:
  ringdance report checkpoints/folder-resnet18
  ringdance predict checkpoints/folder-resnet18 new-photos -o labels.csv
  ringdance export checkpoints/folder-resnet18 -o model.onnx"""


class _Parser(argparse.ArgumentParser):
    """Escapes control codes in its errors, which may quote file names that a shell's * expanded."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse the command line. Flags that a subcommand passes on are in `trainer_flags`."""
    parser = _Parser(
        "ringdance",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    add_help_flag(parser)
    version = f"ringdance {ringdance.__version__}"
    parser.add_argument(
        "--version", action="version", version=version, help="Show the version and exit."
    )
    add_subcommands(parser, "subcommand", _SUBCOMMANDS)
    options, others = parser.parse_known_args(command_words(arguments))
    if others and not hasattr(options.command, "TAKES_TRAINER_FLAGS"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.trainer_flags = others
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit code."""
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
    """Return an error with a cause and a remedy, or None for a bug, which needs its traceback."""
    if isinstance(error, RunError):
        return error
    known = explained(error)
    if known is None and isinstance(error, OSError):
        return RunError(
            f"The system reports this: {printable(error.strerror or str(error))}.\n"
            "Check the named files and the disks that hold them, then try again."
        )
    return known

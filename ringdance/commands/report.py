"""Write one HTML page on how runs did: curves, classes and mistakes."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ringdance.commands.data_options import path
from ringdance.commands.outputs import add_output_arguments, check_output, writing
from ringdance.commands.protected import files_named_by, refuse_inputs
from ringdance.runs.records import RunRecords
from ringdance.utils import RunError, printable, require, say, warn

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review

EXAMPLES = """\
  ringdance report checkpoints/folder-resnet18
  ringdance report checkpoints/cifar10-* --curves-only -o comparison.html"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=path, metavar="RUN", help="finished or not")
    add_output_arguments(parser, "the page", "report.html")
    parser.add_argument("--curves-only", action="store_true", help="do not validate the models")
    parser.add_argument("--data", help="the data, if it has moved since the run")
    parser.add_argument("--device", help="auto, cpu, cuda or cuda:N")


def run(options: argparse.Namespace) -> int:
    check_output(options.out, options.overwrite, (".html", ".htm"))
    folders = [named.parent if named.suffix == ".pt" else named for named in options.runs]
    runs = [RunRecords.read(folder) for folder in folders]
    for records in runs:
        refuse_inputs(options.out, files_named_by(records.settings))
    require("The report", "plots", "matplotlib")
    from ringdance.reports.page import render

    reviews = [_review(named, options) for named in options.runs]
    with writing(options.out, options.overwrite) as file:
        file.write(render(runs, reviews))
    say(printable(f"Wrote {options.out}."))
    return 0


def _review(named: Path, options: argparse.Namespace) -> "Review | str":
    """Or why there is none. The curves are still worth a page."""
    if options.curves_only:
        return "The report was made with --curves-only."
    from ringdance.config.checking import check_layer
    from ringdance.inference.trained import checkpoint_of
    from ringdance.reports.mistakes import review

    typed = check_layer({n: value for n in ("data", "device") if (value := getattr(options, n))})
    try:
        checkpoint = checkpoint_of(named)
        say(printable(f"validating {checkpoint}"), sys.stderr)
        return review(checkpoint, typed)
    except RunError as error:
        reason = str(error).partition("\n")[0] + " If the data has moved, name it with --data."
        warn(printable(f"{named} gets its curves alone. {reason}"))
        return reason

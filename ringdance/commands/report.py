"""Write one HTML page on how runs did: scores, curves, classes and mistakes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ringdance.commands.data_options import path
from ringdance.commands.outputs import add_output_arguments, check_output, writing
from ringdance.commands.protected import files_named_by, refuse_inputs
from ringdance.registry import DATASETS, NETWORKS, plugins
from ringdance.registry.table import is_object_name
from ringdance.runs.records import RunRecords
from ringdance.utils import RunError, UserError, printable, require, say, warn

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review

EXAMPLES = """\
  ringdance report checkpoints/folder-resnet18
  ringdance report checkpoints/cifar10-* --curves-only -o comparison.html
  ringdance report checkpoints/own-network --plugin mine"""

# The parts of a user's own that validation needs, by their settings.
_PARTS = {"arch": NETWORKS, "dataset": DATASETS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "runs",
        nargs="+",
        type=path,
        metavar="RUN",
        help="A run's folder or checkpoint. Runs that differ only in their seed are averaged.",
    )
    add_output_arguments(parser, "Write the page to this file.", "report.html")
    parser.add_argument(
        "--curves-only",
        action="store_true",
        help="Do not validate the models again. The page then has no classes or mistakes.",
    )
    parser.add_argument("--data", help="Read the data from here, if it has moved since the run.")
    parser.add_argument("--device", help="Validate on this device: auto, cpu, cuda or cuda:N.")
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="Import this module, which has a run's network or data set. It may be repeated.",
    )
    parser.add_argument(
        "-a",
        "--arch",
        metavar="MODULE:FACTORY",
        help="Your own network, for the runs that name it or were given theirs as an object.",
    )
    parser.add_argument(
        "--dataset",
        metavar="MODULE:NAME",
        help="Your own data set, for the runs that name it or were given theirs as an object.",
    )


def run(options: argparse.Namespace) -> int:
    """Write the page, and return the exit code."""
    check_output(options.out, options.overwrite, (".html", ".htm"))
    folders = [named.parent if named.suffix == ".pt" else named for named in options.runs]
    runs = [RunRecords.read(folder) for folder in folders]
    for records in runs:
        refuse_inputs(options.out, files_named_by(records.settings))
    require("The report", "plots", "matplotlib")
    from ringdance.reports.page import render

    reviews: Sequence[Review | str]
    if options.curves_only:
        reviews = ["The report was made with --curves-only."] * len(runs)
    else:
        reviews = _review_all(runs, options)
    with writing(options.out, options.overwrite) as file:
        file.write(render(runs, reviews))
    say(printable(f"Wrote {options.out}."))
    return 0


def _review_all(runs: list[RunRecords], options: argparse.Namespace) -> list["Review | str"]:
    from ringdance.config.checking import check_layer

    names = ("data", "device", "plugin", *_PARTS)
    typed = check_layer({name: getattr(options, name) for name in names if getattr(options, name)})
    typed_parts = {setting: typed.pop(setting) for setting in _PARTS if setting in typed}
    replaced = {
        setting: _names_replaced_by(name, setting, runs) for setting, name in typed_parts.items()
    }
    # A module that cannot be imported is a mistake in the command, and no fault of one run.
    with plugins.allowing(typed.get("plugin", ()), typed_parts.values()):
        reviews = []
        for named, records in zip(options.runs, runs, strict=True):
            own_parts = {
                setting: name
                for setting, name in typed_parts.items()
                if records.settings.get(setting) in replaced[setting]
            }
            reviews.append(_review(named, records, typed | own_parts))
    return reviews


def _names_replaced_by(name: str, setting: str, runs: list[RunRecords]) -> list[str]:
    """Return the runs' names of the part that `name` gives again. Other runs keep their own."""
    table = _PARTS[setting]
    stored = sorted({str(run.settings[setting]) for run in runs if setting in run.settings})
    objects = [each for each in stored if is_object_name(each) and plugins.is_reference(name)]
    namesake = f"<{name.partition(':')[2]}>"
    if namesake in objects:
        objects = [namesake]
    if len(objects) > 1:
        raise UserError(
            printable(f"{table.flag} {name} could stand for any of {', '.join(objects)}.")
            + f"\nMake one report for each {table.kind}, or add --curves-only."
        )
    if not objects and name not in stored:
        raise UserError(
            printable(f"No run has the {table.kind} {name}: they have {', '.join(stored)}.")
            + f"\nGive {table.flag} the name that the run was trained with, or leave it out."
        )
    return [name, *objects]


def _review(named: Path, records: RunRecords, typed: dict[str, Any]) -> "Review | str":
    """Return the run's mistakes, or why there are none. The curves are still worth a page."""
    from ringdance.inference.trained import checkpoint_of
    from ringdance.reports.mistakes import review

    if records.settings.get("open_set"):
        return "The run has --open-set, so its validation images have no classes to be mistaken."
    reason = _missing_code(records.settings | typed)
    if not reason:
        try:
            checkpoint = checkpoint_of(named)
            say(printable(f"validating {checkpoint}"), sys.stderr)
            return review(checkpoint, typed)
        except RunError as error:
            reason = _explain(error, records)
    warn(printable(f"the report has only the curves of {named}. {reason}"))
    return reason


def _missing_code(settings: dict[str, Any]) -> str:
    """Say which flags would give a run its user's network and data set. Empty if it lacks none."""
    parts, flags = [], []
    for setting, table in _PARTS.items():
        name = str(settings.get(setting))
        if is_object_name(name):
            flags.append(f"{table.flag} module:name")
        elif plugins.is_reference(name) and name not in table:
            flags.append(f"--plugin {name.partition(':')[0]}")
        else:
            continue
        parts.append(f"the {table.kind} {name}")
    if not parts:
        return ""
    return (
        f"The run needs your code for {' and '.join(parts)}, and no code is imported unasked. "
        f"To see its classes and mistakes, add {' '.join(dict.fromkeys(flags))}."
    )


def _explain(error: RunError, records: RunRecords) -> str:
    """Most remedies of the trainer name flags that this command does not have."""
    cause, _, remedy = str(error).partition("\n")
    if cause.endswith(":"):  # The traceback of a user's code follows.
        return f"{cause} {' '.join(remedy.splitlines()[-2:])}"
    if "--plugin" in remedy:
        return f"{cause} If a module of yours registers it, add --plugin MODULE."
    if not any(records.settings.get(name) for name in ("data", "train_dir", "val_dir")):
        return cause
    return f"{cause} If the data has moved, name it with --data."

"""Measure the speed of training on several numbers of ranks, or of the data loader alone."""

import argparse
import importlib.util
import io
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ringdance.bench.launching import launch_words, measure
from ringdance.commands.data_options import at_least
from ringdance.commands.outputs import (
    add_output_arguments,
    check_output,
    check_together,
    write_together,
)
from ringdance.commands.protected import refuse_inputs, refuse_training_data
from ringdance.utils import RunError, UserError, printable, say, warn

TAKES_TRAINER_FLAGS = True
EXAMPLES = """\
  ringdance bench -a resnet50 --image-size 224 --ranks 1,2,4,8
  ringdance bench photos --strategy zero --ranks 8,16 --launcher 'srun --mpi=pmix -n {ranks}'
  ringdance bench photos --workers 0,2,4,8

DATA and all other flags mean the same as in training. Without DATA, the images are synthetic."""
_NAMES_OF_DATA = {"data", "dataset", "train_dir", "resume"}


def _counts(lowest: int) -> Callable[[str], list[int]]:
    """Make the argparse type of a list of whole numbers, each at least `lowest`."""

    def counts(text: str) -> list[int]:
        whole_number = at_least(lowest)
        # Text without any item is passed on whole, to be reported as no number.
        items = text.replace(",", " ").split() or [text]
        return [whole_number(item) for item in items]

    return counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `ringdance bench`."""
    parser.add_argument(
        "--ranks",
        type=_counts(1),
        metavar="N,N",
        help="The numbers of ranks to time training on, separated by commas. The default is 1, "
        "unless --workers is given.",
    )
    parser.add_argument(
        "--workers",
        type=_counts(0),
        metavar="N,N",
        help="Time the data loader alone, with each of these numbers of worker processes.",
    )
    parser.add_argument(
        "--steps",
        type=at_least(1),
        default=20,
        metavar="N",
        help="The number of steps to time in each measurement, after a warm-up. The default is 20.",
    )
    parser.add_argument(
        "--launcher",
        help="The program that starts the ranks: horovodrun, mpirun, torchrun, or a command of "
        "your own with {ranks} in it. The default is horovodrun if Horovod is installed, and "
        "otherwise torchrun.",
    )
    add_output_arguments(
        parser, "Write the results to this file, and a plot beside it.", "bench.json"
    )


def run(options: argparse.Namespace) -> int:
    """Take the measurements, print and save the results, and return the exit code."""
    from ringdance.bench.results import collect, describe

    files = _result_files(options.out)
    flags = _trainer_flags(options.trainer_flags, files)
    check_together(files, options.overwrite)
    counts = sorted(set(options.ranks or ()))
    if not counts and not options.workers:
        counts = [1]
    launches = [launch_words(options.launcher, ranks) for ranks in counts]
    training, inputs, failure = [], [], None
    try:
        for ranks, launch in zip(counts, launches, strict=True):
            say(f"timing {ranks} rank(s)", sys.stderr)
            training.append(measure(launch, "training", options.steps, flags))
        for workers in sorted(set(options.workers or ())):
            say(f"timing the input with {workers} worker(s)", sys.stderr)
            row = measure([sys.executable], "input", options.steps, [*flags, "-j", str(workers)])
            inputs.append({"workers": workers} | row)
    except RunError as error:
        if not (training or inputs):
            raise
        failure = error  # What has been measured is kept.
    results = collect(training, inputs)
    say(describe(results))
    for file in files:  # Only now is a resumed run's data known.
        refuse_training_data(file, results["settings"])
    _write(results, files, options.overwrite)
    if failure:
        raise failure
    return 0


def _result_files(out: Path) -> list[Path]:
    """Return the paths of the results and of their plot."""
    check_output(out, overwrite=True, suffixes=(".json",))
    return [out, out.with_suffix(".png")]


def _write(results: dict[str, Any], files: list[Path], overwrite: bool) -> None:
    out, plot = files
    document = json.dumps(results, indent=2).encode() + b"\n"
    if importlib.util.find_spec("matplotlib"):
        from ringdance.bench.plots import draw

        picture = io.BytesIO()
        draw(results, picture)
        write_together({out: document, plot: picture.getvalue()}, overwrite)
        say("\n" + printable(f"Wrote {out} and {plot}."))
    else:
        # An older plot would pass for that of these results.
        write_together({out: document}, overwrite, obsolete=[plot])
        warn(printable(f"only {out} is written. For a plot, run pip install matplotlib."))


def _trainer_flags(words: list[str], outputs: list[Path]) -> list[str]:
    """Check the trainer's flags, also against the `outputs`, and add synthetic data if need be."""
    from ringdance.config.flags import parse_flags
    from ringdance.config.resolve import combine_typed

    flags = parse_flags(words)
    typed = combine_typed(flags)
    if typed.get("evaluate"):
        raise UserError("--evaluate takes no step to time.\nLeave it out.")
    for file in outputs:
        refuse_inputs(file, flags["config"])
        refuse_training_data(file, typed)
    if typed.keys() & _NAMES_OF_DATA:
        return words
    return [*words, "--dataset", "synthetic"]

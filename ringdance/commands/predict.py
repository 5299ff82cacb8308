"""Label pictures with a trained model."""

import argparse
import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ringdance.commands.data_options import at_least, path, progress
from ringdance.commands.network_options import (
    add_data_argument,
    add_network_arguments,
    add_normalisation_arguments,
)
from ringdance.commands.outputs import add_output_arguments, writing
from ringdance.commands.picture_options import (
    add_computing_arguments,
    check_out,
    in_precision,
    list_pictures,
    readable,
)
from ringdance.commands.protected import refuse_inputs
from ringdance.commands.streams import is_stream
from ringdance.inference.multi_label_tables import multi_label_lines
from ringdance.inference.tables import FORMATS, lines
from ringdance.utils import UserError, printable, say, write_line

if TYPE_CHECKING:
    from ringdance.inference.trained import Trained

EXAMPLES = """\
  ringdance predict checkpoints/folder-resnet18 cat.jpg --top-k 3
  ringdance predict checkpoints/folder-resnet18/last.pt new-photos -o labels.csv
  ringdance predict checkpoints/multi-label-run new-photos.zip --threshold 0.8"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "run",
        type=path,
        metavar="RUN",
        help="Use this checkpoint, or the best model of the run in this folder.",
    )
    parser.add_argument(
        "pictures",
        nargs="+",
        type=path,
        metavar="PICTURE",
        help="Label these image files, and all images in and below these folders and zips.",
    )
    add_output_arguments(
        parser, f"Write a file that ends in {', '.join(FORMATS)}, in place of printing a table."
    )
    parser.add_argument(
        "--format",
        choices=["csv", "jsonl", "table"],
        help="Choose the format, whatever the file's ending is.",
    )
    parser.add_argument(
        "--top-k",
        type=at_least(1),
        metavar="K",
        help="Give the K likeliest classes of each picture. The default is 1. A multi-label model "
        "gives all classes that reach their thresholds, and with this flag at most K of them.",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="Let a multi-label model give each class whose probability is at least P. By default "
        "each class has its own threshold, which was chosen on the validation images.",
    )
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="Give confidences that match how often the model is right on its validation images. "
        "The first such call validates the model.",
    )
    add_data_argument(parser, "--calibrate")
    add_computing_arguments(parser)
    add_network_arguments(parser)
    add_normalisation_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Print or write the labels, and return the exit code."""
    out = options.out
    if out:
        needs_ending = not (options.format or is_stream(out))
        check_out(options, options.run, tuple(FORMATS) if needs_ending else ())
    from ringdance.inference.predicting import find_device, label
    from ringdance.inference.trained import checkpoint_of
    from ringdance.runtime.cpu import keep_freed_memory

    device = find_device(options.device)
    if out:
        refuse_inputs(out, [checkpoint_of(options.run)])
    trained = _load(options)
    pictures = list_pictures(options, trained)
    say(_model_line(trained), sys.stderr)
    trained = in_precision(trained, options.fp32, device)
    if not trained.large_classifier:
        keep_freed_memory()
    ending = out.suffix.lower() if out else ""
    form = options.format or FORMATS.get(ending, "table")
    top_k = options.top_k
    predictions = label(trained, pictures, top_k, device, options.batch_size, options.workers)
    # Rows on a terminal are their own progress, and a bar would cut through them.
    shows_rows = not out and sys.stdout and sys.stdout.isatty()
    silent = contextlib.nullcontext(lambda count: None)
    with silent if shows_rows else progress("labelled", len(pictures), sys.stderr) as advance:
        rows = readable(predictions, advance)
        if trained.thresholds is None:
            texts = lines(rows, form, min(top_k or 1, len(trained.classes)), trained.classes)
        else:
            texts = multi_label_lines(rows, form, trained.classes)
        if out:
            _write(texts, out, options.overwrite)
        else:
            _print(texts)
    if out:
        say(printable(f"Wrote {out}."), sys.stderr)
    return 0


def _load(options: argparse.Namespace) -> "Trained":
    from ringdance.inference.trained import load_trained, with_normalisation, with_threshold

    if options.data and not options.calibrate:
        raise UserError("--data has no effect without --calibrate.\nAdd that, or leave it out.")
    trained = load_trained(options.run, options.arch, options.plugin, "streamed")
    trained = with_normalisation(trained, options.mean, options.std)
    if options.calibrate:
        from ringdance.inference.calibration import calibrated
        from ringdance.inference.validating import Validation

        where = options.run, options.arch, options.plugin, options.data, options.device
        trained = calibrated(trained, Validation(*where))
    return with_threshold(trained, options.threshold)


def _model_line(trained: "Trained") -> str:
    line = f"{printable(trained.origin)}: {len(trained.classes):,} classes"
    if trained.thresholds is None:
        return line
    low, high = min(trained.thresholds), max(trained.thresholds)
    if low == high:
        return f"{line}, multi-label, with the threshold {low:.3g}"
    return f"{line}, multi-label, with thresholds from {low:.3g} to {high:.3g}"


def _write(texts: Iterable[str], out: Path, overwrite: bool) -> None:
    with writing(out, overwrite) as file:
        if file.isatty():
            texts = map(printable, texts)
        file.writelines(f"{text}\n".encode(errors="backslashreplace") for text in texts)


def _print(texts: Iterable[str]) -> None:
    """A program that reads the rows gets every name as it is. A terminal would obey some."""
    if sys.stdout is None:
        return
    if sys.stdout.isatty():
        texts = map(printable, texts)
    for text in texts:
        write_line(text)
        sys.stdout.flush()  # write_line passes over a full disk, but rows must not be lost.

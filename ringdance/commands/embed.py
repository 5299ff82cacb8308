"""Write the embeddings of pictures, from a run or a published backbone."""

import argparse
import sys
from pathlib import Path

from ringdance.commands.data_options import path, progress
from ringdance.commands.network_options import add_network_arguments, add_normalisation_arguments
from ringdance.commands.outputs import add_output_arguments, writing
from ringdance.commands.picture_options import (
    add_computing_arguments,
    check_out,
    in_precision,
    list_pictures,
    readable,
)
from ringdance.commands.streams import is_stream
from ringdance.utils import printable, say

EXAMPLES = """\
  ringdance embed checkpoints/folder-quicknet gallery -o gallery.npz
  ringdance embed hf:facebook/dinov2-small photos.zip -o photos.npz"""
_PREPROCESSING = ("mean", "std", "image_size", "resize_mode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "source",
        metavar="RUN",
        help="Use this checkpoint, the best model of the run in this folder, or a backbone as "
        "--weights names it: hf:OWNER/NAME, or a file of weights with -a.",
    )
    parser.add_argument(
        "pictures",
        nargs="+",
        type=path,
        metavar="PICTURE",
        help="Embed these image files, and all images in and below these folders and zips.",
    )
    about_out = "Write the arrays paths and embeddings to this .npz file."
    add_output_arguments(parser, about_out, required=True)
    parser.add_argument(
        "--raw",
        action="store_true",
        help="Write the vectors as the network gives them. By default each gets the length 1, so "
        "that a dot product is a cosine.",
    )
    parser.add_argument(
        "--image-size", metavar="PIXELS", help="Give a backbone another size than its own."
    )
    parser.add_argument(
        "--resize-mode",
        metavar="crop|squash|pad",
        help="Say how a picture gets the shape of a backbone's input.",
    )
    add_computing_arguments(parser)
    add_network_arguments(parser)
    add_normalisation_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Write the embeddings, and return the exit code."""
    out = options.out
    check_out(options, Path(options.source), () if is_stream(out) else (".npz",))
    from ringdance.inference.embedding import embeddings, load_for_embedding
    from ringdance.inference.embedding_file import write_embeddings
    from ringdance.inference.passes import find_device
    from ringdance.runtime.cpu import keep_freed_memory

    device = find_device(options.device)
    steps = {name: getattr(options, name) for name in _PREPROCESSING}
    trained = load_for_embedding(options.source, options.arch, options.plugin, steps)
    pictures = list_pictures(options, trained)
    trained = in_precision(trained, options.fp32, device)
    keep_freed_memory()
    found = embeddings(
        trained, pictures, device, not options.raw, options.batch_size, options.workers
    )
    say(printable(f"{trained.origin}: {trained.preprocessing.summary_line()}"), sys.stderr)
    with (
        progress("embedded", len(pictures), sys.stderr) as advance,
        writing(out, options.overwrite) as file,
    ):
        rows = ((e.path, e.vector) for e in readable(found, advance) if e.vector is not None)
        count, width = write_embeddings(rows, file, None if is_stream(out) else out.parent)
    say(printable(f"Wrote {count:,} embeddings of {width:,} values to {out}."), sys.stderr)
    return 0

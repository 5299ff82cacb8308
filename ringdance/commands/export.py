"""Write a trained model as safetensors, a state dict, ONNX or a torch.export program."""

import argparse
import json
from typing import TYPE_CHECKING

from ringdance.commands.data_options import path
from ringdance.commands.network_options import (
    add_data_argument,
    add_network_arguments,
    add_normalisation_arguments,
)
from ringdance.commands.outputs import (
    add_output_arguments,
    check_output,
    check_together,
    write_together,
    writing,
)
from ringdance.commands.protected import refuse_inputs
from ringdance.utils import UserError, printable, say

if TYPE_CHECKING:
    from ringdance.inference.exporting import Exported
    from ringdance.inference.trained import Trained

EXAMPLES = """\
  ringdance export checkpoints/folder-resnet18 -o model.onnx
  ringdance export checkpoints/folder-resnet18 -o small.onnx --int8
  ringdance export checkpoints/folder-quicknet -o embedder.onnx --embeddings
  ringdance export checkpoints/folder-resnet18/last.pt -o model.safetensors"""
_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx", ".pt2")
_WITHOUT_METADATA = (".pt", ".pth")
_DEFAULT_MAX_DROP = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "run",
        type=path,
        metavar="RUN",
        help="Export this checkpoint, or the best model of the run in this folder.",
    )
    about_out = f"Write this file. Its ending chooses the format: {', '.join(_SUFFIXES)}."
    add_output_arguments(parser, about_out, required=True)
    parser.add_argument(
        "--embeddings",
        action="store_true",
        help="Leave out the classifier. The model then gives embeddings of the length 1.",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="Quantise an ONNX model to 8 bits, which makes it about a quarter of the size. It is "
        "scored on the run's validation images before it is written.",
    )
    parser.add_argument(
        "--max-drop",
        type=float,
        metavar="POINTS",
        help="Refuse an int8 model that loses more than this many points of top-1 accuracy, of "
        "mAP if it is multi-label, or of recall at 1 with --embeddings. "
        f"The default is {_DEFAULT_MAX_DROP:g}.",
    )
    add_data_argument(parser, "--int8")
    add_network_arguments(parser)
    add_normalisation_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Write the model, and return the exit code."""
    from ringdance.inference.exporting import export
    from ringdance.inference.trained import checkpoint_of, load_trained, with_normalisation

    out, suffix = options.out, options.out.suffix.lower()
    _check_int8_flags(options)
    files = [out]
    refuse_inputs(out, [checkpoint_of(options.run)])
    if suffix in _WITHOUT_METADATA:
        files.append(out.with_name(f"{out.name}.json"))
        refuse_inputs(files[1], [options.run])
        check_together(files, options.overwrite)
    else:
        check_output(out, options.overwrite, _SUFFIXES)
    trained = load_trained(
        options.run, options.arch, options.plugin, "unused" if options.embeddings else "whole"
    )
    trained = with_normalisation(trained, options.mean, options.std)
    exported = export(trained, suffix, options.embeddings)
    outputs = exported.metadata["output"]
    verdict = f"Its {outputs} are within {exported.difference:.1e} of the checkpoint's."
    if options.int8:
        exported, verdict = _quantised(exported, trained, options)
    if suffix in _WITHOUT_METADATA:
        metadata = json.dumps(exported.metadata, indent=2) + "\n"
        write_together({out: exported.content, files[1]: metadata.encode()}, options.overwrite)
    else:
        with writing(out, options.overwrite) as file:
            file.write(exported.content)
    names = " and ".join(map(str, files))
    say(printable(f"Wrote {names} from {trained.origin}. {verdict}"))
    if exported.metadata["multi_label"]:
        say("It is multi-label: compare each logit's sigmoid with the metadata's thresholds.")
    return 0


def _check_int8_flags(options: argparse.Namespace) -> None:
    if options.int8 and options.out.suffix.lower() != ".onnx":
        raise UserError("--int8 writes only ONNX.\nName a file that ends in .onnx.")
    for flag, value in (("--max-drop", options.max_drop), ("--data", options.data)):
        if value is not None and not options.int8:
            raise UserError(f"{flag} has no effect without --int8.\nAdd that, or leave it out.")
    if options.max_drop is not None and not 0 <= options.max_drop <= 100:
        raise UserError(f"--max-drop is {options.max_drop:g}.\nGive points from 0 to 100.")


def _quantised(
    exported: "Exported", trained: "Trained", options: argparse.Namespace
) -> tuple["Exported", str]:
    """Also returns what to tell the user of the result."""
    from ringdance.inference.quantising import quantise
    from ringdance.inference.validating import Validation

    validation = Validation(
        options.run, options.arch, options.plugin, options.data, open_set=options.embeddings
    )
    most_drop = _DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
    content, scores = quantise(exported, trained, validation, most_drop)
    share = len(content) / len(exported.content)
    size = f"It has {len(content) / 2**20:,.2f} MiB, which is {share:.0%} of the size in float32."
    return exported._replace(content=content), f"{size} {scores}"

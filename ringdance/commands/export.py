"""Write a trained model as safetensors, a state dict, ONNX or a torch.export program."""

import argparse
import json

from ringdance.commands.data_options import path
from ringdance.commands.network_options import add_network_arguments, add_normalisation_arguments
from ringdance.commands.outputs import (
    add_output_arguments,
    check_output,
    check_together,
    write_together,
    writing,
)
from ringdance.commands.protected import refuse_inputs
from ringdance.utils import printable, say

EXAMPLES = """\
  ringdance export checkpoints/folder-resnet18 -o model.onnx
  ringdance export checkpoints/folder-resnet18/last.pt -o model.safetensors"""
_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx", ".pt2")
_WITHOUT_METADATA = (".pt", ".pth")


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
    add_network_arguments(parser)
    add_normalisation_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Write the model, and return the exit code."""
    from ringdance.inference.exporting import export
    from ringdance.inference.trained import checkpoint_of, load_trained, with_normalisation

    out, suffix = options.out, options.out.suffix.lower()
    files = [out]
    refuse_inputs(out, [checkpoint_of(options.run)])
    if suffix in _WITHOUT_METADATA:
        files.append(out.with_name(f"{out.name}.json"))
        refuse_inputs(files[1], [options.run])
        check_together(files, options.overwrite)
    else:
        check_output(out, options.overwrite, _SUFFIXES)
    trained = load_trained(options.run, options.arch, options.plugin)
    trained = with_normalisation(trained, options.mean, options.std)
    exported = export(trained, suffix)
    if suffix in _WITHOUT_METADATA:
        metadata = json.dumps(exported.metadata, indent=2) + "\n"
        write_together({out: exported.content, files[1]: metadata.encode()}, options.overwrite)
    else:
        with writing(out, options.overwrite) as file:
            file.write(exported.content)
    names = " and ".join(map(str, files))
    say(
        printable(f"Wrote {names} from {trained.origin}.")
        + f" Its logits are within {exported.difference:.1e} of the checkpoint's."
    )
    if exported.metadata["multi_label"]:
        say("It is multi-label: compare each logit's sigmoid with the metadata's thresholds.")
    return 0

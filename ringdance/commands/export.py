"""Write a trained model as safetensors, a state dict, ONNX or a torch.export program."""

import argparse
import contextlib
import json

from ringdance.commands.data_options import path
from ringdance.commands.outputs import add_output_arguments, check_output, writing
from utils import UserError, say

EXAMPLES = """\
  ringdance export checkpoints/folder-resnet18 -o model.onnx
  ringdance export checkpoints/folder-resnet18/last.pt -o model.safetensors"""
_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx", ".pt2")
_WITHOUT_METADATA = (".pt", ".pth")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN", help="a checkpoint, or a run for its best")
    add_output_arguments(parser, f"its ending is the format: {', '.join(_SUFFIXES)}", required=True)


def run(options: argparse.Namespace) -> int:
    out, suffix = options.out, options.out.suffix.lower()
    beside = [out.with_name(f"{out.name}.json")] if suffix in _WITHOUT_METADATA else []
    check_output(out, options.overwrite, _SUFFIXES)
    for file in beside:
        check_output(file, options.overwrite)
    from ringdance.inference.exporting import export
    from ringdance.inference.trained import checkpoint_of, load_trained
    from ringdance.training.run_folder import RunFolder

    home = RunFolder(out.resolve().parent)
    own_files = [home.last, home.previous, home.best] if home.config.exists() else []
    if out.resolve() in (checkpoint_of(options.run).resolve(), *own_files):
        raise UserError(f"{out} is a run's own checkpoint.\nName another file with -o.")
    trained = load_trained(options.run)
    exported = export(trained, suffix)
    with contextlib.ExitStack() as files:
        files.enter_context(writing(out, options.overwrite)).write(exported.content)
        for file in beside:
            text = json.dumps(exported.metadata, indent=2) + "\n"
            files.enter_context(writing(file, options.overwrite)).write(text.encode())
    say(
        f"Wrote {' and '.join(map(str, [out, *beside]))} from {trained.origin}. Its logits are "
        f"within {exported.difference:.1e} of the checkpoint's."
    )
    return 0

"""Draw a run's first training images as the network would see them."""

import argparse
import itertools
from typing import TYPE_CHECKING

from ringdance.commands.data_options import at_least
from ringdance.commands.outputs import add_output_arguments, check_output, writing
from ringdance.commands.protected import refuse_inputs, refuse_training_data
from ringdance.utils import UserError, printable, say

if TYPE_CHECKING:
    from torch import Tensor

TAKES_TRAINER_FLAGS = True
EXAMPLES = """\
  ringdance data preview photos --recipe imagenet-v2 -o batch.png

DATA and all other flags are the trainer's."""
_KINDS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the picture's file and its number of images."""
    add_output_arguments(parser, "Write the picture to this file.", "preview.png")
    parser.add_argument(
        "--count",
        type=at_least(1, 1024),
        default=36,
        metavar="N",
        help="Show N images. The default is 36.",
    )


def run(options: argparse.Namespace) -> int:
    """Draw the picture, and return the exit code."""
    from ringdance.config.flags import parse_flags
    from ringdance.config.resolve import combine_typed

    flags = parse_flags(options.trainer_flags)
    refuse_inputs(options.out, flags["config"])
    refuse_training_data(options.out, combine_typed(flags))
    check_output(options.out, options.overwrite, tuple(_KINDS))
    if flags.get("evaluate"):
        raise UserError("--evaluate has no training images to draw.\nLeave it out.")
    from ringdance.reports.thumbnails import contact_sheet, to_picture
    from ringdance.training.run import open_alone

    with open_alone(flags | {"dry_run": True}) as trainer:
        if trainer.plan.checkpoint is not None:  # Only now is a resumed run's data known.
            refuse_training_data(options.out, trainer.settings.model_dump())
        passes = (one for batch in trainer.batches.train(0, 0) for one in batch.passes)
        samples = (pair for one in passes for pair in zip(*one, strict=True))
        pictures, captions = [], []
        for image, label in itertools.islice(samples, options.count):
            pictures.append(to_picture(image, trainer.plan.preprocessing))
            captions.append(_caption(label, trainer.batches.data.classes))
    with writing(options.out, options.overwrite) as file:
        contact_sheet(pictures, captions).save(file, _KINDS[options.out.suffix.lower()])
    say(printable(f"Wrote {len(pictures)} images to {options.out}."))
    return 0


def _caption(label: "Tensor", classes: list[str]) -> str:
    """Name an image's class, or in multi-label data each of its classes on a line of its own."""
    numbers = label.nonzero().flatten().tolist() if label.ndim else [int(label)]
    return "\n".join(printable(classes[number]) for number in numbers) or "(no label)"

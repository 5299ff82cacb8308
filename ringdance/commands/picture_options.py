"""What the commands share that run a model over a user's pictures."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from ringdance.commands.data_options import at_least
from ringdance.commands.outputs import check_output
from ringdance.commands.places import check_reachable
from ringdance.commands.protected import refuse_among_pictures, refuse_inputs
from ringdance.utils import UserError, printable, warn

if TYPE_CHECKING:
    import torch

    from ringdance.inference.listed import Pictures
    from ringdance.inference.trained import Trained


class _Result(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def problem(self) -> str | None: ...


Result = TypeVar("Result", bound=_Result)


def add_computing_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the device, the precision, the batch and the workers."""
    parser.add_argument(
        "--device", default="auto", help="Compute on auto (the default), cpu, cuda or cuda:N."
    )
    parser.add_argument(
        "--fp32", action="store_true", help="Compute in float32, whatever precision the run had."
    )
    parser.add_argument(
        "-b",
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help="Take N pictures at once. The default is the run's validation batch.",
    )
    parser.add_argument(
        "-j", "--workers", type=at_least(0), metavar="N", help="Decode images in N processes."
    )


def check_out(options: argparse.Namespace, model: Path, suffixes: tuple[str, ...]) -> None:
    """Raise `UserError` if -o may not be written."""
    check_reachable(options.out, "Name another place with -o.")
    refuse_inputs(options.out, [model, *options.pictures])
    refuse_among_pictures(options.out, options.pictures)
    check_output(options.out, options.overwrite, suffixes)


def list_pictures(options: argparse.Namespace, trained: "Trained") -> "Pictures":
    """List the pictures, which must be some, and none of them the output."""
    from ringdance.inference.listed import Pictures

    pictures = Pictures(options.pictures, trained.preprocessing.reading_version)
    pictures.require_some()
    if options.out:
        refuse_inputs(options.out, (location.path for _, location in pictures.located()))
    return pictures


def in_precision(trained: "Trained", fp32: bool, device: "torch.device") -> "Trained":
    """Apply --fp32, or advise it where it is faster."""
    from ringdance.runtime.precision import has_fast_bf16

    if fp32:
        settings = trained.settings.model_copy(update={"precision": "fp32"})
        return replace(trained, model=trained.model.float(), settings=settings)
    if device.type == "cpu" and "16" in trained.settings.precision and not has_fast_bf16(device):
        warn(f"this CPU is slow in the run's {trained.settings.precision}. --fp32 is faster.")
    return trained


def readable(results: Iterable[Result], advance: Callable[[int], object]) -> Iterator[Result]:
    """Give the results of the files that could be read, and warn of the others."""
    sound = broken = 0
    for result in results:
        advance(1)
        if result.problem:
            broken += 1
            warn(printable(f"{result.path} is left out: {result.problem}."))
        else:
            sound += 1
            yield result
    if not sound:
        raise UserError("None of the files could be read.\nName image files or folders.")
    if broken:
        warn(f"{broken:,} of {sound + broken:,} files could not be read, and have no row.")

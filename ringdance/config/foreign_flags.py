"""Flags of pytorch/examples, Apex, TorchShard and Horovod's examples, in ringdance's terms."""

import argparse
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ringdance.config.ranges import MOST_RANKS, quoted, whole_number
from ringdance.config.settings import Overrides, flag
from ringdance.utils import UserError

_PRECISIONS = {"O0": "fp32", "O1": "fp16", "O2": "fp16"}


@dataclass(frozen=True)
class Launch:
    """Says how this process joins the others. It is needed before any --config file is read."""

    multiprocessing_distributed: bool = False
    dist_url: str | None = None
    dist_backend: str | None = None
    world_size: int = -1
    rank: int = -1
    local_rank: int = -1
    gpu: int | None = None


class _Alias(NamedTuple):
    """Maps another trainer's flags to a setting. With a `value`, they are a switch that sets it."""

    flags: tuple[str, ...]
    setting: str
    value: str | None = None


_ALIASES = (
    _Alias(("--print-freq", "-p"), "log_every"),
    _Alias(("--b",), "batch_size"),
    _Alias(("--learning-rate",), "peak_lr"),
    _Alias(("--no-cuda",), "device", "cpu"),
    _Alias(("--enable-amp-mode",), "precision", "fp16"),
    _Alias(("--enable-zero-optim",), "strategy", "zero"),
    _Alias(("--opt-level",), "precision"),
)


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that let the command lines of other trainers work."""
    _add_launch_flags(parser)
    _add_aliases(parser)


def _add_launch_flags(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group(
        "Distributed training without torchrun",
        "These flags connect the ranks of main.py, as in the ImageNet trainer of pytorch/examples.",
    )
    number = whole_number(-1, MOST_RANKS)  # Other trainers take -1 for "not given".
    section.add_argument(
        "--multiprocessing-distributed",
        action="store_true",
        help="Start one rank for each GPU of this node.",
    )
    section.add_argument(
        "--dist-url",
        metavar="URL",
        help="The address at which the ranks meet: tcp://HOST:PORT, file://PATH, or the default "
        "env://, which reads it from the environment.",
    )
    section.add_argument(
        "--dist-backend",
        choices=["nccl", "gloo"],
        help="The backend of torch.distributed. The default is nccl with GPUs, and otherwise gloo.",
    )
    section.add_argument(
        "--world-size", type=number, metavar="N", help="The number of nodes in the job."
    )
    section.add_argument(
        "--rank", type=number, metavar="N", help="The number of this node, counted from 0."
    )
    section.add_argument(
        "--local-rank",
        "--local_rank",
        type=number,
        metavar="N",
        help="The number of this process on its node. torch.distributed.launch passes it.",
    )
    section.add_argument(
        "--gpu",
        type=whole_number(0, MOST_RANKS),
        metavar="N",
        help="The number of the GPU that this process uses.",
    )


def _add_aliases(parser: argparse.ArgumentParser) -> None:
    section = parser.add_argument_group(
        "Flags of other trainers", "These flags are other names for settings above."
    )
    for alias in _ALIASES:
        keywords: dict[str, Any]
        if alias.value:
            keywords = {"action": "store_const", "const": alias.value}
            meaning = f"This is the same as {flag(alias.setting)} {alias.value}."
        else:
            keywords = {"metavar": "X"}
            meaning = f"This is the same as {flag(alias.setting)}."
        if alias.flags == ("--opt-level",):
            meaning = "Apex's level O0 means --precision fp32, and O1 and O2 mean --precision fp16."
        section.add_argument(*alias.flags, dest=alias.flags[0], help=meaning, **keywords)


def translate(typed: Overrides) -> tuple[Overrides, Launch]:
    """Replace other trainers' flags by ringdance's settings, and take out those of the `Launch`."""
    typed = dict(typed)
    launch_names = [field.name for field in fields(Launch) if field.name in typed]
    launch = Launch(**{name: typed.pop(name) for name in launch_names})
    level = typed.get("--opt-level")
    if level is not None:
        if level not in _PRECISIONS:
            raise UserError(
                f"--opt-level cannot be {quoted(level)}: the weights always stay in fp32.\n"
                "Use O0, O1 or O2 (with the letter O), or --precision."
            )
        typed["--opt-level"] = _PRECISIONS[level]
    for alias in _ALIASES:
        spelling, setting = alias.flags[0], alias.setting
        if spelling not in typed:
            continue
        value = typed.pop(spelling)
        typed.setdefault(setting, value)
        if typed[setting] != value:
            raise UserError(
                f"{spelling} means {flag(setting)} {quoted(value)}, "
                f"but {quoted(typed[setting])} is given too.\n"
                "Keep one of the two."
            )
    if launch.gpu is not None and ("device" in typed or launch.multiprocessing_distributed):
        raise UserError(
            f"--gpu {launch.gpu} must be the only choice of a device.\n"
            "Leave it out, or else --device, --no-cuda and --multiprocessing-distributed."
        )
    return typed, launch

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
    """How this one process joins the others. It is needed before any --config file is read."""

    multiprocessing_distributed: bool = False
    dist_url: str | None = None
    dist_backend: str | None = None
    world_size: int = -1
    rank: int = -1
    local_rank: int = -1
    gpu: int | None = None


class _Alias(NamedTuple):
    """With a `value`, the flags are a switch that sets it."""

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
    add = parser.add_argument_group("joining ranks without torchrun (main.py)").add_argument
    number = whole_number(-1, MOST_RANKS)  # Other trainers take -1 for "not given".
    add("--multiprocessing-distributed", action="store_true", help="start a rank for each GPU")
    add("--dist-url", metavar="URL", help="where they meet: tcp://HOST:PORT, file://PATH or env://")
    add("--dist-backend", choices=["nccl", "gloo"], help="default: nccl with GPUs, else gloo")
    add("--world-size", type=number, metavar="N", help="the number of nodes")
    add("--rank", type=number, metavar="N", help="this node's number")
    add("--local-rank", "--local_rank", type=number, metavar="N", help="as launchers pass it")
    add("--gpu", type=whole_number(0, MOST_RANKS), metavar="N", help="this process's GPU")
    add = parser.add_argument_group("other trainers' spellings").add_argument
    for flags, setting, value in _ALIASES:
        how: dict[str, Any] = {"action": "store_const", "const": value} if value else {}
        meaning = f"{flag(setting)} {value or ''}".strip()
        if flags == ("--opt-level",):
            meaning = "O0 is --precision fp32; O1 and O2 are --precision fp16"
        add(*flags, dest=flags[0], metavar=None if value else "X", help=meaning, **how)


def translate(typed: Overrides) -> tuple[Overrides, Launch]:
    """`typed` with ringdance's own names alone, and the launch."""
    typed = dict(typed)
    launch = Launch(**{f.name: typed.pop(f.name) for f in fields(Launch) if f.name in typed})
    if (level := typed.get("--opt-level")) is not None:
        if level not in _PRECISIONS:
            raise UserError(
                f"--opt-level cannot be {quoted(level)}: the weights always stay in fp32.\n"
                "Use O0, O1 or O2 (with the letter O), or --precision."
            )
        typed["--opt-level"] = _PRECISIONS[level]
    for (spelling, *_), setting, _ in _ALIASES:
        if spelling in typed and typed.setdefault(setting, value := typed.pop(spelling)) != value:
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

"""The command line, made from the settings' schema. It imports no torch, so it answers at once."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ringdance import __version__
from ringdance.config.foreign_flags import Launch, add_foreign_flags, translate
from ringdance.config.launcher import launcher_rank
from ringdance.config.settings import GROUPS, Overrides, check_layer, flags_of
from ringdance.utils import UserError, did_you_mean, printable

_DESCRIPTION = """\
Train an image classifier.

  python main.py data --recipe cifar-quick          one device
  python main.py photos --recipe finetune           a folder with one folder per class
  horovodrun -np 2 python main_horovod.py data      two ranks
  torchrun --nproc-per-node 2 main.py data          two ranks, without Horovod
  python main.py --resume                           continue the newest run

Most runs need only DATA, --recipe, -a, --epochs, -b, --lr and --out. --dry-run shows the rest.
Precedence: recipe < stored run < --config files < flags.
`ringdance --help` lists the tools that report on a run, predict with it and export it."""
_REPEATABLE = {"plugin": "MODULE", "metrics": "NAMES", "callbacks": "NAMES"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{printable(message)}.\nSee --help for the flags.")

    def print_help(self, file: Any = None) -> None:
        if launcher_rank() == 0:
            super().print_help(file)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def _split_at_commas(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _argument(name: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if name in _REPEATABLE:
        return {"action": "extend", "type": _split_at_commas, "metavar": _REPEATABLE[name]}
    if name == "resume":
        return {"nargs": "?", "const": "", "metavar": "PATH"}
    return {"metavar": "|".join(choices_of(field)) or name.rpartition("_")[2].upper()}


def _build_parser() -> _Parser:
    parser = _Parser(
        usage="%(prog)s [DATA] [FLAGS]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ringdance {__version__}")
    parser.add_argument("--config", action="append", metavar="FILE", help="TOML; repeatable")
    for settings in GROUPS:
        section = parser.add_argument_group(settings.__doc__)
        for name, field in settings.model_fields.items():
            if name == "data":
                section.add_argument(name, nargs="?", metavar="DATA", help=field.description)
            else:
                keywords = _argument(name, field)
                section.add_argument(*flags_of(name), dest=name, help=field.description, **keywords)
    add_foreign_flags(parser)
    return parser


def _suggestion(option: str, known: list[str]) -> str:
    # A --no- form is close in its letters, and means the opposite.
    if not option.startswith("--no"):
        known = [each for each in known if not each.startswith("--no-")]
    # Of several flags that hold the word, the shortest is the closest.
    return did_you_mean(option, sorted(known, key=len)).strip()


def parse_flags(arguments: Sequence[str] | None = None) -> Overrides:
    """The settings that were typed, under `config` the list of files, and any `launch`."""
    parser = _build_parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    known = [option for action in parser._actions for option in action.option_strings]
    for word in arguments:
        option = word.partition("=")[0]
        if option.startswith("--") and option not in (*known, "--"):
            remedy = _suggestion(option, known) or "See --help for the flags."
            raise UserError(f"There is no flag {printable(option)}.\n{remedy}")
    typed, launch = translate(vars(parser.parse_intermixed_args(arguments)))
    files = typed.pop("config", [])
    return {**check_layer(typed), "config": files} | (
        {"launch": launch} if launch != Launch() else {}
    )

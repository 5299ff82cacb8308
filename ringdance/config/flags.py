"""The command line, made from the settings' schema. It imports no torch, so it answers at once."""

import argparse
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ringdance import __version__
from ringdance.config.checking import check_layer
from ringdance.config.foreign_flags import Launch, add_foreign_flags, translate
from ringdance.config.launcher import launcher_rank
from ringdance.config.ranges import command_words
from ringdance.config.schema import split_at_commas, traits
from ringdance.config.settings import GROUPS, Overrides, flags_of
from ringdance.utils import UserError, did_you_mean, printable

_DESCRIPTION = """\
Train an image classifier on one device or on many.

Examples:
  python main.py data --recipe cifar-quick          Train on CIFAR with one device.
  python main.py photos --recipe auto               Learn from one subfolder for each class.
  horovodrun -np 2 python main_horovod.py data      Train on two ranks with Horovod.
  torchrun --nproc-per-node 2 main.py data          Train on two ranks without Horovod.
  python main.py --resume                           Continue the newest run.

A rank is one process of a distributed job, and usually has one GPU. A run is one training from
start to finish, with a folder for its checkpoints and logs.

Most runs need only DATA, --recipe, -a, --epochs, -b, --lr and --out. The recipe supplies the other
settings, and --dry-run shows the result. Flags override --config files, which override the stored
settings of a resumed run, which override the recipe.

`ringdance --help` lists the tools that report on a run, predict with it and export it."""
_CONFIG_HELP = (
    "Read settings from this TOML file, whose keys are the names of the flags. The flag may be "
    "repeated, and later files override earlier ones."
)

_FLAGS_OF_LAUNCH = ("--min-np", "--max-np", "--host-discovery-script", "--max-restarts")


class _Parser(argparse.ArgumentParser):
    """Raises a `UserError` in place of exiting, and prints the help on rank 0 only."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{printable(message)}.\nSee --help for the flags.")

    def print_help(self, file: Any = None) -> None:
        if launcher_rank() == 0:
            super().print_help(file)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    """Return the words that a setting accepts, or an empty tuple if it has no fixed choices."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            return get_args(kind)
    return ()


def _metavar(name: str, field: FieldInfo) -> str:
    """Return the word that stands for a setting's value in the help."""
    if traits(field)["metavar"]:
        return traits(field)["metavar"]
    if choices_of(field):
        return "|".join(choices_of(field))
    if traits(field)["reads_as"] == "path":
        return "PATH"
    last_word = name.rpartition("_")[2]
    return last_word.upper()


def _flag_keywords(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return argparse's keywords for a setting's flag. Values stay text, for the schema to read."""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    keywords: dict[str, Any] = {"metavar": _metavar(name, field)}
    if traits(field)["repeatable"]:
        keywords.update(action="extend", type=split_at_commas)
    if name == "resume":
        keywords.update(nargs="?", const="")
    return keywords


def _build_parser() -> _Parser:
    parser = _Parser(
        usage="%(prog)s [DATA] [FLAGS]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help="Show this help and exit.")
    version = f"ringdance {__version__}"
    parser.add_argument(
        "--version", action="version", version=version, help="Show the version and exit."
    )
    parser.add_argument("--config", action="append", metavar="FILE", help=_CONFIG_HELP)
    for settings in GROUPS:
        section = parser.add_argument_group(settings.heading, settings.__doc__)
        for name, field in settings.model_fields.items():
            if name == "data":
                section.add_argument(name, nargs="?", metavar="DATA", help=field.description)
            else:
                keywords = _flag_keywords(name, field)
                section.add_argument(*flags_of(name), dest=name, help=field.description, **keywords)
    add_foreign_flags(parser)
    return parser


def _suggestion(option: str, known: list[str]) -> str:
    """Return a sentence that names the known flag closest to `option`, or an empty string."""
    # A --no- form is close in its letters, and means the opposite.
    if not option.startswith("--no"):
        known = [each for each in known if not each.startswith("--no-")]
    # Of several flags that hold the word, the shortest is the closest.
    return did_you_mean(option, sorted(known, key=len)).strip()


def parse_flags(arguments: Sequence[str] | None = None) -> Overrides:
    """Parse and check a command line, and return the settings that it gives.

    The result also has the list of --config files under "config", and a `Launch` under "launch" if
    any of its flags were given. `arguments` defaults to those of this process.
    """
    parser = _build_parser()
    arguments = command_words(arguments)
    known = [option for action in parser._actions for option in action.option_strings]
    for word in arguments:
        option = word.partition("=")[0]
        if option.startswith("--") and option not in (*known, "--"):
            remedy = _suggestion(option, known) or "See --help for the flags."
            if option in _FLAGS_OF_LAUNCH:
                remedy = "It belongs to `ringdance launch`, and goes before that command's --."
            raise UserError(f"There is no flag {printable(option)}.\n{remedy}")
    parsed = parser.parse_intermixed_args(arguments)
    typed, launch = translate(vars(parsed))
    files = typed.pop("config", [])
    flags = {**check_layer(typed), "config": files}
    if launch != Launch():
        flags["launch"] = launch
    return flags

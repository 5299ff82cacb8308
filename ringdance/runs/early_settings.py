"""Guesses the run's settings before the ranks connect, for the choices Horovod makes at its start.

A wrong guess makes a run slower, but never changes its result. Errors in the files are ignored
here, because rank 0 reports them once the ranks are connected.
"""

import contextlib
import os
from pathlib import Path

from ringdance.config.files import read_config, read_typed_recipe
from ringdance.config.resolve import combine_typed
from ringdance.config.settings import Overrides
from ringdance.registry import STRATEGIES, find_strategy
from ringdance.runs.folder import RunFolder
from ringdance.utils import UserError


def typed_settings(flags: Overrides) -> Overrides:
    """Merge the flags with the --config files, if this rank can read those."""
    # A file that is a pipe can be read only once, so it is left for later.
    if all(os.path.isfile(file) for file in flags.get("config", [])):
        with contextlib.suppress(UserError):
            return combine_typed(flags)
    return flags


def guess_settings(flags: Overrides) -> Overrides | None:
    """Return the user's settings on top of those of the resumed run or of the recipe.

    The result is None if that run or recipe cannot be read.
    """
    try:
        typed = typed_settings(flags)
        resumed = _resumed_folder(typed)
        if resumed is not None:
            return read_config(resumed.config) | typed
        return read_typed_recipe(typed) | typed
    except (UserError, OSError):
        return None


def _resumed_folder(typed: Overrides) -> RunFolder | None:
    out = None
    if typed.get("out"):
        out = RunFolder(Path(typed["out"]))
    if typed.get("auto_resume") and out and out.resumable_files:
        return out
    if typed.get("resume"):
        source = Path(typed["resume"])
        if source.is_file():
            return RunFolder(source.parent)
        return RunFolder(source)
    if typed.get("resume") == "":  # --resume was given without a path.
        return out or RunFolder.newest()
    return None


def sums_gradients(settings: Overrides) -> bool:
    """Whether the strategy sums gradients. A user's is not imported yet, and is taken to do so."""
    name = settings.get("strategy")
    return name not in STRATEGIES.names() or find_strategy(settings["strategy"]).sums_gradients


def may_split_ranks(settings: Overrides | None) -> bool:
    """Return whether the run may need an allreduce among only some of its ranks.

    Of gossip's topologies only one does. The others exchange in pairs or among all ranks.
    """
    if settings is None:
        return True
    if settings.get("strategy") == "gossip":
        return settings.get("topology") == "alternating-exp-ring"
    return bool(settings.get("enable_model_parallel") and settings.get("model_parallel_size"))

"""A guess at the run's settings before the ranks have met, for what Horovod fixes at its start.

A wrong guess makes a run slower, never different. Mistakes in the files are passed over here,
because rank 0 reports them once the ranks have met.
"""

import contextlib
import os
from pathlib import Path

from ringdance.config.files import read_config, read_recipe
from ringdance.config.resolve import combine_typed
from ringdance.config.settings import Overrides
from ringdance.runs.folder import RunFolder
from ringdance.utils import UserError


def typed_settings(flags: Overrides) -> Overrides:
    """The flags, over the --config files if this rank can read them."""
    # A pipe can be read only once.
    if all(os.path.isfile(file) for file in flags.get("config", [])):
        with contextlib.suppress(UserError):
            return combine_typed(flags)
    return flags


def guess_settings(flags: Overrides) -> Overrides | None:
    """What was typed, over the resumed run's settings or the recipe. None if it is unknown."""
    try:
        typed = typed_settings(flags)
        resumed = _resumed_folder(typed)
        if resumed is not None:
            return read_config(resumed.config) | typed
        if "recipe" in typed:
            return read_recipe(typed["recipe"]) | typed
    except (UserError, OSError):
        return None
    return typed


def _resumed_folder(typed: Overrides) -> RunFolder | None:
    out = RunFolder(Path(typed["out"])) if typed.get("out") else None
    if typed.get("auto_resume") and out and out.resumable_files:
        return out
    if typed.get("resume"):
        source = Path(typed["resume"])
        return RunFolder(source.parent if source.is_file() else source)
    if typed.get("resume") == "":
        return out or RunFolder.newest()
    return None


def may_split_ranks(settings: Overrides | None) -> bool:
    """Whether some of the ranks may sum among themselves. Other topologies take pairs, or all."""
    if settings is None:
        return True
    if settings.get("strategy") == "gossip":
        return settings.get("topology") == "alternating-exp-ring"
    return bool(settings.get("enable_model_parallel") and settings.get("model_parallel_size"))

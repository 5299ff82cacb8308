"""Checks that all ranks were started with the same settings."""

import contextlib
from pathlib import Path

import ringdance
from ringdance.config.files import read_config
from ringdance.config.settings import Overrides, flag, settings_with
from ringdance.parallel import Group
from ringdance.runtime.failures import fail_together
from ringdance.utils import UserError

# Each process has its own launch flags. The --config files are compared by content, not by name.
_MAY_DIFFER = {"launch", "config"} | settings_with("per_host")


def refuse_differing_ranks(flags: Overrides, group: Group) -> None:
    """Raise a `UserError` if a rank's settings or version differ from rank 0's.

    Only rank 0's flags are obeyed, so another rank's would be silently ignored. All ranks must
    call it.
    """
    if group.size == 1:
        return
    files = flags.get("config", [])
    own = {flag(name): value for name, value in flags.items() if name not in _MAY_DIFFER}
    own["the version of ringdance"] = ringdance.__version__
    own["the number of --config files"] = len(files)
    configs = {}
    for number, file in enumerate(files):
        with contextlib.suppress(UserError):  # Only rank 0 needs to see it.
            configs[number] = read_config(Path(file))
    on_rank_0, configs_on_rank_0 = group.broadcast_object((own, configs))
    with fail_together(group):
        _refuse_differences(own, on_rank_0, where="")
        for number, config in configs.items():
            if number in configs_on_rank_0:
                _refuse_differences(config, configs_on_rank_0[number], f" in {files[number]}")


def _refuse_differences(here: Overrides, on_rank_0: Overrides, where: str) -> None:
    for name in sorted(here.keys() | on_rank_0.keys()):
        if here.get(name) != on_rank_0.get(name) and name not in _MAY_DIFFER:
            raise UserError(
                f"{name}{where} is {here.get(name, 'not given')}, but on rank 0 "
                f"{on_rank_0.get(name, 'not given')}.\n"
                "Start all ranks with the same command, settings and installation."
            )

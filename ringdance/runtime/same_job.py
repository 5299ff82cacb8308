"""Refusing ranks that were not started for the same run."""

import contextlib
from pathlib import Path

import ringdance
from ringdance.config.files import read_config
from ringdance.config.settings import Overrides, flag
from ringdance.parallel import Group
from ringdance.runtime.failures import fail_together
from ringdance.utils import UserError

# Hosts may differ in these. Rank 0's are used, but for the launch, which is each process's own.
_MAY_DIFFER = {"launch", "config", "out", "resume", "progress", "mirror", "mirror_checksum"}
_MAY_DIFFER |= {"workers", "preload", "time_limit"}


def refuse_differing_ranks(flags: Overrides, group: Group) -> None:
    """Only rank 0's flags are obeyed, so another rank's would be dropped in silence."""
    if group.size == 1:
        return
    own = {flag(name): value for name, value in flags.items() if name not in _MAY_DIFFER}
    own["the version of ringdance"] = ringdance.__version__
    own["the number of --config files"] = len(files := flags.get("config", []))
    configs = {}
    for number, file in enumerate(files):
        with contextlib.suppress(UserError):  # Only rank 0 needs to see it.
            configs[number] = read_config(Path(file))
    first, first_configs = group.broadcast_object((own, configs))
    pairs = [(own, first, "")]
    pairs += [
        (configs[n], first_configs[n], f" in {files[n]}") for n in configs if n in first_configs
    ]
    with fail_together(group):
        for here, there, where in pairs:
            for name in sorted(here.keys() | there.keys()):
                if here.get(name) != there.get(name) and name not in _MAY_DIFFER:
                    raise UserError(
                        f"{name}{where} is {here.get(name, 'not given')}, but on rank 0 "
                        f"{there.get(name, 'not given')}.\n"
                        "Start all ranks with the same command, settings and installation."
                    )

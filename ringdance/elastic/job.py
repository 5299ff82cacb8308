"""What the user has asked `ringdance launch` to run, and the command line of one attempt."""

import importlib.util
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringdance.config.durations import parse_duration
from ringdance.config.files import read_typed_recipe
from ringdance.config.flags import parse_flags
from ringdance.config.resolve import combine_typed
from ringdance.config.settings import Overrides, flag
from ringdance.elastic.gathering import RankCounts
from ringdance.utils import UserError, warn

# In place of the trainer's defaults, which suit a job that a person has to start again.
_STALL_SECONDS, _CHECKPOINT_OVERHEAD = 60.0, 0.05
# horovodrun imports torch only to ask whether Horovod has MPI, which would add seconds to each
# restart. The ranks find that out themselves.
_HOROVODRUN = (
    "import horovod.runner.launch as launcher; launcher.mpi_built = lambda verbose: True; "
    "launcher.run_commandline()"
)
_REFUSED = {
    "overwrite": "Choose another --out, or delete that folder on all hosts.",
    "evaluate": "Validate with horovodrun or main.py.",
    "dry_run": "Try the flags with horovodrun or main.py.",
}
_TOPOLOGIES_FOR_ANY_RANKS = (None, "base2", "complete")


@dataclass(frozen=True)
class Job:
    """The trainer's `flags`, with the run's `folder` and the launch's timers among them.

    `deadline` is the end of --time-limit on the monotonic clock. `again` names, for messages,
    the command that continues the run.
    """

    flags: Sequence[str]
    folder: Path
    stall_seconds: float
    deadline: float
    horovodrun_flags: Sequence[str]
    again: str

    def command(self, ranks_by_host: Mapping[str, int], has_checkpoint: bool) -> list[str]:
        """Return the horovodrun for one attempt."""
        flags = list(self.flags)
        if has_checkpoint:  # If it has gone since, the run must not begin again.
            flags += ["--resume", str(self.folder)]
        if math.isfinite(self.deadline):
            flags += ["--time-limit", f"{max(1, self.deadline - time.monotonic()):.0f}s"]
        script = importlib.util.find_spec("main_horovod")
        assert script and script.origin
        return [
            *(sys.executable, "-P", "-c", _HOROVODRUN, "--disable-cache"),
            *("-np", str(sum(ranks_by_host.values()))),
            *("-H", ",".join(f"{host}:{ranks}" for host, ranks in ranks_by_host.items())),
            *self.horovodrun_flags,
            *(sys.executable, script.origin, *flags),
        ]


def plan_job(words: Sequence[str], horovodrun_flags: Sequence[str], counts: RankCounts) -> Job:
    """Check the trainer's flags, and add those that let it be started again."""
    if words and Path(words[0]).name.startswith(("python", "main_horovod.py", "ringdance-")):
        raise UserError(
            f"ringdance launch starts the trainer by itself, and needs no {words[0]}.\n"
            "Give only DATA and the flags, as in: ringdance launch -np 4 -- photos --out run"
        )
    typed = combine_typed(parse_flags(words))
    for name, remedy in _REFUSED.items():
        if typed.get(name):
            raise UserError(f"{flag(name)} does not suit a job that restarts itself.\n{remedy}")
    _warn_of_unsuitable_counts(typed, counts)
    folder, stall_seconds = _folder(typed), typed.get("stall_timeout", _STALL_SECONDS)
    flags = [*words, "--auto-resume", "--out", str(folder), "--stall-timeout", str(stall_seconds)]
    if not typed.keys() & {"checkpoint_minutes", "checkpoint_overhead"}:
        flags += ["--checkpoint-overhead", str(_CHECKPOINT_OVERHEAD)]
    seconds = parse_duration(typed["time_limit"]) if typed.get("time_limit") else math.inf
    is_named = typed.get("out") or typed.get("resume")
    again = "the command again" if is_named else f"the command again with --out {folder}"
    return Job(flags, folder, stall_seconds, time.monotonic() + seconds, horovodrun_flags, again)


def _warn_of_unsuitable_counts(typed: Overrides, counts: RankCounts) -> None:
    """It is no error, since the hosts' slots may only ever add up to numbers that suit."""
    given = read_typed_recipe(typed) | typed
    may_gossip = given.get("strategy", "gossip") == "gossip"  # A resumed run may have it stored.
    needs_certain_counts = {
        "use_adasum": given.get("use_adasum"),
        # Only fewer ranks than planned accumulate gradients.
        "capture_graphs": given.get("capture_graphs") and counts.least < counts.planned,
        "model_parallel_size": (given.get("model_parallel_size") or 1) > 1,
        "topology": may_gossip and given.get("topology") not in _TOPOLOGIES_FOR_ANY_RANKS,
    }
    names = [name for name, needs in needs_certain_counts.items() if needs]
    if names and counts.least < counts.most:
        warn(
            f"{' and '.join(map(flag, names))} may not run on every number of ranks from "
            f"{counts.least} to {counts.most}. The launch ends if it comes to such a number. "
            "Without --min-np and --max-np, it keeps its number and waits for lost hosts."
        )


def _folder(typed: Overrides) -> Path:
    """The same absolute path on all hosts. Links stay, since each host may have its own."""
    named = typed.get("out") or typed.get("resume")
    if "resume" in typed and not typed.get("out") and (not named or named.endswith(".pt")):
        raise UserError(
            "The hosts must agree on the run's folder.\nName it with --resume RUN or --out RUN."
        )
    folder = Path(os.path.abspath(named or time.strftime("checkpoints/launch-%Y%m%d-%H%M%S")))
    source = Path(os.path.abspath(typed.get("resume") or folder))
    if source.parent == folder and source.name != "last.pt":
        raise UserError(
            f"A launch always takes the newest checkpoint of {folder}, not {source.name}.\n"
            "To go back to that one, choose a new --out."
        )
    return folder

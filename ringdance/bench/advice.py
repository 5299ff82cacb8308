"""Which strategy suits the measured link. It is an estimate from bytes and seconds."""

from typing import Any, NamedTuple

from ringdance.bench.projection import fit_link, project

_TOLERATED_WAIT = 0.1  # Of a step. Below that, no inexact strategy is worth its cost in accuracy.
_LOCAL_STEPS = (8, 16, 32, 64, 128, 256)


class Advice(NamedTuple):
    """The `flags` of the strategy, and the `reason` as the rest of a sentence."""

    flags: str
    reason: str


def advise(row: dict[str, Any]) -> Advice | None:
    """Pick the most exact strategy whose traffic fits beside the computation of a measured `row`.

    Returns None for a single rank, which has no link.
    """
    ranks, size = row["ranks"], row["gradient_bytes"]
    if ranks == 1:
        return None
    link = fit_link(row["allreduce_seconds"], row["wire_seconds"], ranks)
    if link is None:
        return Advice("--strategy allreduce", "since large messages take no longer than small ones")
    compute = row["compute_seconds"] + row["data_seconds"]
    speed = f"at {8e-6 * link.bytes_per_second:,.0f} Mbit/s"
    job = (row["compute_seconds"], size, row["settings"]["bucket_mb"] * 2**20, row["data_seconds"])
    # Horovod's cycle is no matter of the link, so it is left out.
    (summing,) = project(link._replace(delay_seconds=0), *job, ranks=[ranks])
    waiting = 1 - summing["efficiency"]
    if waiting <= _TOLERATED_WAIT:
        return Advice("--strategy allreduce", f"which {speed} waits for {waiting:.0%} of a step")
    reason = f"since {speed} allreduce waits for {waiting:.0%} of a step"
    for bits, flags in ((32, ""), (16, " --wire-bits 16"), (8, " --wire-bits 8")):
        if size * bits / 32 / link.bytes_per_second <= compute:
            return Advice(f"--strategy gossip{flags}", reason)
    # An average has half of the period in which to arrive.
    needed_steps = 2 * link.allreduce_seconds(size / 4, ranks) / compute
    steps = next((steps for steps in _LOCAL_STEPS if steps >= needed_steps), _LOCAL_STEPS[-1])
    return Advice(f"--strategy local --wire-bits 8 --local-steps {steps}", reason)

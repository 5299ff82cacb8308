"""The strategies and decent-dp on four hosts with a slow link, in network namespaces. Needs root.

python -m benchmarks.slow_link
"""

import argparse
import importlib.util
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.hosts import INTERFACE, Hosts, NoNamespaces, make_hosts
from benchmarks.measure import ROOT, describe_machine, measure, spread

_HOSTS = 4
_ALONE = "no communication"
_OURS = {
    "allreduce": "--strategy allreduce",
    "powersgd": "--strategy powersgd --powersgd-start-epoch 0",
}
_GOSSIP = {"gossip": "--strategy gossip", "gossip in 16 bits": "--strategy gossip --wire-bits 16"}
_LOCAL = {
    "local in 8 bits": "--strategy local --wire-bits 8",
    "local in 8 bits, every 24 steps": "--strategy local --wire-bits 8 --local-steps 24",
}
_LOCAL_STEPS = 48  # Whole periods of `local`, which are also enough to tell 5% apart.
_DECENT = {"decent-dp": "8"}  # MiB in a bucket, as ours. Its default of 25 is no faster.
_RING_ALLREDUCE = [
    *("--mca", "coll_tuned_use_dynamic_rules", "1"),
    *("--mca", "coll_tuned_dynamic_rules_filename", str(ROOT / "benchmarks/ring-allreduce.rules")),
]
_BARE = {"allreduce": "bare sum", "gossip": "bare swap"} | dict.fromkeys(_DECENT, "bare swap")

Seconds = dict[str, float]
"""Per step, by "contender|delay", and of the bare exchanges."""


def _launch(
    hosts: Hosts, options: argparse.Namespace, trainer: str, contenders: dict[str, str]
) -> Seconds:
    job = vars(options) | {"trainer": trainer, "flags": list(contenders.values())}
    if trainer == "alone":  # Ranks that drift apart lend each other their cores: no fair limit.
        job["delays"] = [0.0]
    if trainer == "alone" or contenders is _LOCAL:
        job["steps"] = max(options.steps, _LOCAL_STEPS)
    script = ["-m", "benchmarks.slow_link_ranks", json.dumps(job)]
    variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": INTERFACE}
    commands = [[*hosts.mpirun(), *_RING_ALLREDUCE, sys.executable, *script]]
    if trainer == "decent-dp":
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={hosts.count}"]
        torchrun += [f"--master-addr={hosts.address(0)}"]
        commands = [[*hosts.on(n), *torchrun, f"--node-rank={n}", *script] for n in range(_HOSTS)]
    with ThreadPoolExecutor(len(commands)) as pool:
        first, *_ = pool.map(lambda command: measure(command, variables), commands)
    names = {flags: name for name, flags in contenders.items()}
    results = json.loads(re.findall(r"results=(.*)", first.output)[-1])
    parts = ((key.partition("|"), seconds) for key, seconds in results.items())
    return {names.get(what, what) + bar + delay: seconds for (what, bar, delay), seconds in parts}


def format_table(rounds: list[Seconds], delay: float) -> str:
    """Ratios are taken within each round, so that a drift of the machine cancels."""
    lines = [
        "| Trainer | Seconds per step | Speed over allreduce | Spent waiting | Exchange hidden |"
        " Speed over decent-dp |",
        "|---|---|---|---|---|---|",
    ]
    summing, peer = f"allreduce|{delay}", f"decent-dp|{delay}"
    for key in (key for key in rounds[0] if key.endswith(f"|{delay}")):
        name = key.partition("|")[0]
        excess = [] if delay else [(r[key] - r[f"{_ALONE}|{delay}"], r) for r in rounds]
        hidden = [1 - seconds / r[_BARE[name]] for seconds, r in excess if name in _BARE]
        cells = [
            name,
            spread([r[key] for r in rounds], ".2f"),
            spread([r[summing] / r[key] for r in rounds], ".2f") if summing in rounds[0] else "",
            spread([seconds / r[key] for seconds, r in excess], ".0%")
            if excess and name != _ALONE
            else "",
            spread(hidden, ".0%") if hidden else "",
            spread([r[peer] / r[key] for r in rounds], ".2f") if peer in rounds[0] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _run_rounds(hosts: Hosts, options: argparse.Namespace) -> list[Seconds]:
    summing = _OURS | {flags: flags for flags in options.also}
    launches = [("ringdance", _LOCAL), ("alone", {_ALONE: "alone"})]
    launches += [("ringdance", summing), ("ringdance", _GOSSIP)]
    if importlib.util.find_spec("decent_dp"):
        launches.append(("decent-dp", _DECENT))
    else:
        print("decent-dp is left out. To add it: pip install -e '.[benchmarks]'")
    if options.local_only:
        launches = launches[:2]
    hosts.limit_rate(options.megabits)
    rounds: list[Seconds] = []
    for number in range(1, options.rounds + 1):
        rounds.append({})
        for trainer, contenders in launches:
            rounds[-1] |= (results := _launch(hosts, options, trainer, contenders))
            for key, seconds in results.items():
                print(f"round {number}  {key}: {seconds:.3f} s", flush=True)
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=200, help="that a host sends per second")
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--delays",
        type=float,
        nargs="+",
        default=[0.0, 2.0],
        help="seconds that each rank stalls, in a random quarter of its steps",
    )
    parser.add_argument("--local-only", action="store_true", help="and no communication")
    parser.add_argument("--also", action="append", default=[], help="flags for a further run")
    options = parser.parse_args()

    print(describe_machine(), flush=True)
    try:
        with make_hosts(_HOSTS) as hosts:
            rounds = _run_rounds(hosts, options)
    except NoNamespaces as cause:
        raise SystemExit(f"The hosts cannot be made: {cause}.\nRun it as root.") from None
    for delay in options.delays:
        print(f"\nWith stragglers of {delay:g} s:" if delay else "\nWithout stragglers:")
        print(format_table(rounds, delay))
    if not options.local_only:
        print(f"\nAn epoch's end under gossip: {spread([r['epoch end'] for r in rounds], '.1f')} s")


if __name__ == "__main__":
    main()

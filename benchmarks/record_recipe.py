"""cifar-94 under horovodrun, in turns with the published record recipes in PyTorch.

python -m benchmarks.record_recipe data [FLAGS FOR THE TRAINER]

A tuned peer has ringdance's allocator setting, and the precision and the choice of compiling that
were fastest in a trial before the first round.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import (
    KEEP_MEMORY,
    ROOT,
    describe_machine,
    horovodrun,
    measure,
    spread,
    tunings,
)


def _peer_seconds(recipe: str, flags: list[object], variables: dict[str, str]) -> float:
    command = [sys.executable, "-m", "benchmarks.record_peer", recipe, *flags]
    printed = measure(command, variables | {"PYTHONPATH": str(ROOT)}).output
    return float(printed.rpartition(" seconds=")[2].split()[0])


def _fastest_tuning(flags: list[object]) -> str:
    seconds = {}
    for tuning in tunings():
        tried = [*flags, *tuning.split(), "--steps", 2]
        seconds[tuning] = _peer_seconds("airbench94", tried, KEEP_MEMORY)
        print(f"airbench94 with {tuning}: {seconds[tuning]:.0f} s", flush=True)
    return min(seconds, key=seconds.__getitem__)


def _train(command: list[object], out: Path) -> tuple[float, float, float]:
    """Return top-1 with the test-time views and without, and the whole command's seconds."""
    with tempfile.TemporaryDirectory() as cache:  # So that the time includes compiling the kernels.
        run = measure([*command, "--out", out], {"XDG_CACHE_HOME": cache})
    summary = json.loads((out / "summary.json").read_text())
    return summary["val_tta"]["top1"], summary["val"]["top1"], run.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="CIFAR-10")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--baseline-batch", type=int, help="in place of the recipes' own")
    parser.add_argument("--tuning", help="the tuned peers' flags, which spares the trial")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options, flags = parser.parse_known_args()

    print(describe_machine(), flush=True)
    batch: list[object] = ["--batch-size", options.baseline_batch] if options.baseline_batch else []
    tuning = options.tuning or _fastest_tuning(batch)
    print(f"The tuned peers have {tuning}.")
    peers = {
        "tuned E1": ("e1", [*batch, *tuning.split()], KEEP_MEMORY),
        "tuned airbench94": ("airbench94", [*batch, *tuning.split()], KEEP_MEMORY),
        "stock airbench94": ("airbench94", [*batch, "--steps", 1], {}),
    }
    command = [*horovodrun(options.ranks), ROOT / "main_horovod.py", options.data, *flags]
    print(f"| Seed | Top-1 with views | Top-1 plain | Seconds | {' | '.join(peers)} |")
    print("|---" * (4 + len(peers)) + "|")
    scores, ratios = [], []
    with tempfile.TemporaryDirectory() as temporary:
        for seed in options.seeds:
            out = Path(options.keep or temporary, f"seed-{seed}")
            viewed, plain, own = _train([*command, "--recipe", "cifar-94", "--seed", seed], out)
            others = [_peer_seconds(*peer) for peer in peers.values()]
            scores.append(viewed)
            ratios.append([seconds / own for seconds in others])
            times = " | ".join(f"{seconds:.0f}" for seconds in (own, *others))
            print(f"| {seed} | {viewed:.2f} | {plain:.2f} | {times} |", flush=True)
    print(f"mean top-1 with views: {statistics.mean(scores):.2f}")
    for name, of_peer in zip(peers, zip(*ratios, strict=True), strict=True):
        print(f"speed relative to {name}: {spread(of_peer, '.2f')}")


if __name__ == "__main__":
    main()

"""Accuracy and wall time of the cifar-quick recipe under horovodrun, over several seeds.

python -m benchmarks.quick_recipe data [FLAGS FOR THE TRAINER]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import ROOT, describe_machine, horovodrun, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="CIFAR-10")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0")
    options, flags = parser.parse_known_args()

    print(describe_machine())
    print(
        "| Seed | Top-1 | Seconds of the whole command | Images/s |\n|---|---|---|---|", flush=True
    )
    command = [*horovodrun(options.ranks), ROOT / "main_horovod.py", options.data, *flags]
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as out:
            run = measure([*command, "--recipe", "cifar-quick", "--seed", seed, "--out", out])
            summary = json.loads(Path(out, "summary.json").read_text())
        top1, rate = summary["val"]["top1"], summary["images_per_second"]
        print(f"| {seed} | {top1:.2f} | {run.seconds:.0f} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""cifar-94 under horovodrun, beside the eager airbench94 baseline.

python -m benchmarks.record_recipe data [FLAGS FOR THE TRAINER]

The baseline is timed before each run as it is, and after it with ringdance's allocator setting.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import KEEP_MEMORY, ROOT, describe_machine, horovodrun, measure

_BASELINE_IMAGES = 8 * 50_000


def _baseline_seconds(flags: list[object], variables: dict[str, str]) -> float:
    command = [sys.executable, "-m", "benchmarks.airbench_eager", *flags]
    printed = measure(command, variables | {"PYTHONPATH": str(ROOT)}).output
    return _BASELINE_IMAGES / float(printed.rpartition("images_per_second=")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="CIFAR-10")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--baseline-batch", type=int, default=2000)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options, flags = parser.parse_known_args()

    print(describe_machine())
    print(
        "| Seed | Top-1 with six views | Top-1 plain | Seconds | Baseline's seconds | Time ratio "
        "| With our allocator setting | Time ratio |\n|---|---|---|---|---|---|---|---|",
        flush=True,
    )
    command = [*horovodrun(options.ranks), ROOT / "main_horovod.py", options.data, *flags]
    baseline: list[object] = ["--batch-size", options.baseline_batch, "--steps", 2]
    for seed in options.seeds:
        plain = _baseline_seconds(baseline, {})
        with tempfile.TemporaryDirectory() as fresh:
            out = Path(options.keep or fresh, f"seed-{seed}")
            # An empty cache, so that the time includes compiling the kernels.
            run = measure(
                [*command, "--recipe", "cifar-94", "--seed", seed, "--out", out],
                {"XDG_CACHE_HOME": fresh},
            )
            summary = json.loads((out / "summary.json").read_text())
        tuned = _baseline_seconds(baseline, KEEP_MEMORY)
        scores = " | ".join(f"{summary[key]['top1']:.2f}" for key in ("val_tta", "val"))
        ratios = " | ".join(f"{s:.0f} | {run.seconds / s:.2f}" for s in (plain, tuned))
        print(f"| {seed} | {scores} | {run.seconds:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

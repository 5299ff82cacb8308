"""Step time and peak memory of the sharded classifier, beside TorchShard and a replicated one.

pip install ".[benchmarks]"
python -m benchmarks.sharded_head [--plot docs/sharded-head.png]
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.head_contenders import CONTENDERS
from benchmarks.measure import KEEP_MEMORY, describe_machine, horovodrun, measure, spread

_RANKS = 2


class Result(NamedTuple):
    """Each launch's median `seconds` of a step, and the highest peak of memory."""

    seconds: list[float]
    peak_mib: float


def _run(name: str, classes: int, steps: int) -> Result:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(_RANKS)]
    launcher = horovodrun(_RANKS) if name.startswith("ringdance") else torchrun
    run = measure(
        [*launcher, "-m", "benchmarks.head_contenders", name, classes, steps],
        KEEP_MEMORY if name.endswith("tuned") else None,
    )
    seconds = json.loads(re.findall(r"seconds=(\[.*?\])", run.output)[0])
    return Result([statistics.median(seconds)], run.peak_mib)


def _alternate(names: list[str], classes: int, steps: int, rounds: int) -> dict[str, Result]:
    launches = [{name: _run(name, classes, steps) for name in names} for _ in range(rounds)]
    return {
        name: Result(
            [each[name].seconds[0] for each in launches],
            max(each[name].peak_mib for each in launches),
        )
        for name in names
    }


def _plot(results: dict[str, dict[int, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for name, unordered in results.items():
        by_classes = dict(sorted(unordered.items()))
        thousands = [classes / 1000 for classes in by_classes]
        medians = [statistics.median(result.seconds) for result in by_classes.values()]
        time.plot(thousands, medians, "o-", label=name)
        memory.plot(thousands, [result.peak_mib for result in by_classes.values()], "o-")
    for axes, label in ((time, "seconds per step"), (memory, "peak MiB per rank")):
        axes.set(xlabel="thousands of classes", ylabel=label, ylim=0)
        axes.grid(alpha=0.3)
    time.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--classes", type=int, nargs="+", default=[1000, 100_000, 200_000])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an image file to write")
    options = parser.parse_args()

    print(describe_machine())
    print("| Classes | Head | Seconds per step | Over ours | Peak MiB per rank | Ours over it |")
    print("|---" * 6 + "|")
    results: dict[str, dict[int, Result]] = {name: {} for name in options.contenders}
    for classes in options.classes:
        found = _alternate(options.contenders, classes, options.steps, options.rounds)
        ours = found[options.contenders[0]]
        for name, result in found.items():
            results[name][classes] = result
            slower = [own / first for own, first in zip(result.seconds, ours.seconds, strict=True)]
            time = f"{spread(result.seconds, '.3f')} | {spread(slower, '.2f')}"
            memory = f"{result.peak_mib:,.0f} | {ours.peak_mib / result.peak_mib:.0%}"
            print(f"| {classes:,} | {name} | {time} | {memory} |", flush=True)
    if options.plot:
        _plot(results, options.plot)


if __name__ == "__main__":
    main()

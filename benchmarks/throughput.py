"""A ResNet on CPU ranks: ringdance, tuned DDP, stock Horovod and stock DDP, in turn.

python -m benchmarks.throughput data
python -m benchmarks.throughput --arch resnet50 --batch-size 8 --steps 4

Tuned DDP has ringdance's allocator setting, and the precision and the choice of compiling that
were fastest in a trial before the first round.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import (
    KEEP_MEMORY,
    ROOT,
    describe_machine,
    horovodrun,
    measure,
    spread,
    tunings,
)

WARMUP_STEPS = 3  # As in stock.py, which is not imported: a child's peak memory starts at ours.


class Result(NamedTuple):
    images_per_second: float
    peak_mib: float


def _ringdance(launch: list[object], options: argparse.Namespace, **variables: str) -> Result:
    flags = ["-a", options.arch, "-b", options.batch_size, "--device", "cpu", "--log-every", 1]
    flags += ["--precision", "auto"]
    noise = ["--dataset", "synthetic", "--image-size", 224, "--num-classes", 1000]
    flags += noise if options.arch == "resnet50" else [options.data]
    with tempfile.TemporaryDirectory() as out:
        flags += ["--stop-after-steps", WARMUP_STEPS + options.steps, "--out", out]
        run = measure([*launch, *flags], variables)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()[WARMUP_STEPS:]
    rates = [json.loads(line)["images_per_second"] for line in lines]
    return Result(statistics.median(rates), run.peak_mib)


def _without_communication(options: argparse.Namespace) -> list[Result]:
    """Independent trainers side by side: no Horovod, no MPI, and no waiting for each other."""
    launch: list[object] = [sys.executable, ROOT / "main.py"]
    with ThreadPoolExecutor(options.ranks) as pool:
        jobs = [
            pool.submit(_ringdance, launch, options, OMP_NUM_THREADS="1")
            for _ in range(options.ranks)
        ]
    return [job.result() for job in jobs]


def _stock(command: list[object], options: argparse.Namespace, **variables: str) -> Result:
    sizes = ["--batch-size", options.batch_size, "--steps", options.steps]
    run = measure([*command, *sizes], variables)
    return Result(float(re.findall(r"images_per_second=([\d.]+)", run.output)[-1]), run.peak_mib)


def _torchrun(options: argparse.Namespace) -> list[object]:
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", options.ranks]


def _stock_script(options: argparse.Namespace) -> list[object]:
    return [ROOT / "benchmarks/stock.py", "--data", options.data, "--arch", options.arch]


def _tuned(tuning: str, options: argparse.Namespace) -> Result:
    command = [*_torchrun(options), *_stock_script(options), "ddp", "--tuned", *tuning.split()]
    return _stock(command, options, **KEEP_MEMORY)


def _fastest_tuning(options: argparse.Namespace) -> str:
    rates = {}
    for tuning in tunings():
        rates[tuning], peak_mib = _tuned(tuning, options)
        print(f"DDP with {tuning}: {rates[tuning]:.1f} images/s, {peak_mib:.0f} MiB", flush=True)
    return max(rates, key=rates.__getitem__)


def _one_round(options: argparse.Namespace, tuning: str) -> Iterator[tuple[str, Result]]:
    horovod, torchrun = horovodrun(options.ranks), _torchrun(options)
    peers = {"stock": _stock_script(options)} if options.stock else {}
    peers |= {script.stem: [script] for script in options.peer}
    for name, script in peers.items():
        yield f"{name} Horovod", _stock([*horovod, *script, "horovod"], options)
    yield "ringdance", _ringdance([*horovod, ROOT / "main_horovod.py"], options)
    yield "tuned DDP", _tuned(tuning, options)
    if options.limit:
        rates, peaks = zip(*_without_communication(options), strict=True)
        # Ranks that share a run end when the slowest does, even if they never exchange a byte.
        yield "no communication", Result(min(rates) * options.ranks, max(peaks))
        yield "no communication, rates added", Result(sum(rates), max(peaks))
    for name, script in peers.items():
        yield f"{name} DDP", _stock([*torchrun, *script, "ddp"], options)


def format_table(results: dict[str, list[Result]]) -> str:
    """Ratios are taken within each round, so that a drift of the machine cancels."""
    lines = [
        "| Trainer | Images/s | Our speed over its | Peak MiB per rank | Our peak over its |",
        "|---|---|---|---|---|",
    ]
    for name, rounds in results.items():
        pairs = list(zip(results["ringdance"], rounds, strict=True))
        cells = [
            name,
            spread([result.images_per_second for result in rounds], ".1f"),
            spread(
                [ours.images_per_second / other.images_per_second for ours, other in pairs], ".2f"
            ),
            spread([result.peak_mib for result in rounds], ".0f"),
            spread([ours.peak_mib / other.peak_mib for ours, other in pairs], ".2f"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default="data", help="CIFAR-10, for resnet18")
    parser.add_argument("--arch", choices=["resnet18", "resnet50"], default="resnet18")
    parser.add_argument(
        "--limit",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time trainers that do not communicate",
    )
    parser.add_argument(
        "--stock",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time Horovod and DDP with their defaults",
    )
    parser.add_argument("--tuning", help="tuned DDP's flags, which spares the trial")
    parser.add_argument("--ranks", type=int, default=2, help="give each one core")
    parser.add_argument("--batch-size", type=int, default=32, help="per rank")
    parser.add_argument("--steps", type=int, default=12, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer",
        type=Path,
        action="append",
        default=[],
        help="a further script like stock.py, with its own data",
    )
    options = parser.parse_args()

    print(describe_machine(), flush=True)
    tuning = options.tuning or _fastest_tuning(options)
    print(f"Tuned DDP has {tuning}.")
    results: dict[str, list[Result]] = {}
    for number in range(1, options.rounds + 1):
        for name, result in _one_round(options, tuning):
            rate, peak_mib = result
            results.setdefault(name, []).append(result)
            print(f"round {number}  {name}: {rate:.1f} images/s, {peak_mib:.0f} MiB", flush=True)
    print(format_table(results))


if __name__ == "__main__":
    main()

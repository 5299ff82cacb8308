"""Two million classes on two ranks, with a margin and without: time of a step, and memory.

python -m benchmarks.millions [--rounds 3]

It needs 12 GiB of memory and 25 GiB of disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measure import ROOT, describe_machine, horovodrun, measure, spread
from ringdance.bench import launching

_RANKS, _BATCH, _FEATURES, _STEPS, _PICTURES = 2, 8, 512, 10, 100
_HEADS = ("none", "arcface")


def _flags(classes: int, head: str) -> list[str]:
    flags = f"""--dataset synthetic --num-classes {classes} --image-size 64 -a resnet18 -b {_BATCH}
        --synthetic-samples {_RANKS * _BATCH * _STEPS} --epochs 1 --enable-model-parallel"""
    return [*flags.split(), "--margin", head]


def time_steps(classes: int, rounds: int) -> None:
    """Print the seconds of a step with each classifier, as `ringdance bench` measures them."""
    launch = launching.launch_words(None, _RANKS)
    seconds: dict[str, list[float]] = {head: [] for head in _HEADS}
    for _ in range(rounds):
        for head in _HEADS:
            row = launching.measure(launch, "training", _STEPS, _flags(classes, head))
            seconds[head].append(row["step_seconds"])
    print("| Margin | Seconds per step | Over none |\n|---|---|---|")
    for head, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["none"], strict=True)]
        print(f"| {head} | {spread(times, '.2f')} | {spread(ratios, '.2f')} |", flush=True)


def train(run: Path, classes: int) -> None:
    """Print the peak memory of a run with a margin, which is stopped, resumed and validated."""
    script = [*horovodrun(_RANKS), ROOT / "main_horovod.py"]
    stop = ["--stop-after-steps", _STEPS // 2, "--out", run]
    calls = (
        measure([*script, *_flags(classes, "arcface"), *stop]),
        measure([*script, "--resume", run]),
    )
    peak, shard = max(call.peak_mib for call in calls), classes * _FEATURES * 4 / _RANKS / 2**20
    print(f"training: {peak:,.0f} MiB per rank, {peak / shard:.2f} times its shard", flush=True)


def use(run: Path, folder: Path) -> None:
    """Print the time and the memory of the tools on the trained `run`."""
    pictures = folder / "pictures"
    pictures.mkdir()
    for number in range(_PICTURES):
        Image.effect_noise((64, 64), 60).save(pictures / f"{number}.png")
    tool = Path(sys.executable).with_name("ringdance")
    for name, out in (("predict", "labels.csv"), ("embed", "embeddings.npz")):
        call = measure([tool, name, run, pictures, "-o", folder / out])
        print(f"{name} on {_PICTURES} pictures: {call.seconds:.0f} s, {call.peak_mib:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--classes", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print(describe_machine())
    time_steps(options.classes, options.rounds)
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "run")
        train(run, options.classes)
        use(run, Path(temporary))


if __name__ == "__main__":
    main()

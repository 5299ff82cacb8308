"""Two million classes on two ranks, with a margin and without: time of a step, and memory.

python -m benchmarks.millions [--rounds 3]

Each run is stopped, resumed and validated. It needs 12 GiB of memory and 25 GiB of disk.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measure import ROOT, describe_machine, horovodrun, measure, spread

_RANKS, _BATCH, _FEATURES, _STEPS, _PICTURES = 2, 8, 512, 10, 100
_HEADS = {"plain": [], "arcface": ["--margin", "arcface"]}


def train(out: Path, classes: int, head: list[str]) -> tuple[float, float]:
    """Return the median seconds of a step, and the peak MiB of a rank."""
    script = [*horovodrun(_RANKS), ROOT / "main_horovod.py"]
    flags = f"""--dataset synthetic --num-classes {classes} --image-size 64 -a resnet18 -b {_BATCH}
        --synthetic-samples {_RANKS * _BATCH * _STEPS} --epochs 1 --log-every 1
        --enable-model-parallel --stop-after-steps {_STEPS // 2}"""
    calls = [measure([*script, *flags.split(), *head, "--out", out])]
    calls.append(measure([*script, "--resume", out]))
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    speeds = [record["images_per_second"] for record in records if record["kind"] == "step"]
    return _RANKS * _BATCH / statistics.median(speeds), max(call.peak_mib for call in calls)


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
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in _HEADS}
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "run")
        for _ in range(options.rounds):
            for name, head in _HEADS.items():
                shutil.rmtree(run, ignore_errors=True)
                results[name].append(train(run, options.classes, head))
        use(run, Path(temporary))
    shard_mib = options.classes * _FEATURES * 4 / _RANKS / 2**20
    print("| Classifier | Seconds per step | Over plain | Peak MiB per rank | Over a shard |")
    print("|---" * 5 + "|")
    for name, rounds in results.items():
        seconds, peaks = zip(*rounds, strict=True)
        ratios = [own / plain for own, (plain, _) in zip(seconds, results["plain"], strict=True)]
        time = f"{spread(seconds, '.2f')} | {spread(ratios, '.2f')}"
        print(f"| {name} | {time} | {max(peaks):,.0f} | {max(peaks) / shard_mib:.2f} |")


if __name__ == "__main__":
    main()

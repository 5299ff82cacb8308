"""Time and memory up to the first batch, as the number of files grows.

python -m benchmarks.large_index [--millions 1.28 12.8]

The class folders are links to one real folder, so each entry is listed, but the disk is not filled.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.measure import describe_machine, measure

_CLASS_FILES = 1280
_MIB = 2**20


def _lay_out(folder: Path, count: int) -> int:
    (real := folder / "images").mkdir(parents=True)
    Image.new("RGB", (96, 96)).save(first := real / "n00000000_00000.JPEG", "JPEG")
    for number in range(1, _CLASS_FILES):
        (real / f"n00000000_{number:05d}.JPEG").hardlink_to(first)
    classes = max(2, count // _CLASS_FILES)
    for split, total in (("train", classes), ("val", 1)):
        (folder / "data" / split).mkdir(parents=True)
        for number in range(total):
            (folder / "data" / split / f"n{number:08d}").symlink_to(real)
    return classes * _CLASS_FILES


def _first_batch(data: Path) -> None:
    from benchmarks.trainer_input import training_batches

    rank = psutil.Process()
    imported, began = rank.memory_info().rss, time.perf_counter()
    batches = training_batches(data, "-j", "2")
    epoch = batches.train(0, 0)
    next(epoch)
    seconds = time.perf_counter() - began
    worker = max(child.memory_info().rss for child in rank.children())
    print(json.dumps([seconds, imported / _MIB, rank.memory_info().rss / _MIB, worker / _MIB]))
    batches.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--millions", type=float, nargs="+", default=[1.28, 12.8])
    parser.add_argument("--first-batch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_batch:
        return _first_batch(options.first_batch)

    print(describe_machine("torch"))
    print(
        "| Files | List | Seconds | Rank's MiB | Its peak | A worker's MiB |\n" + "|---" * 6 + "|"
    )
    for millions in options.millions:
        with tempfile.TemporaryDirectory() as scratch:
            count = _lay_out(Path(scratch), round(millions * 1e6))
            command = [sys.executable, "-m", __spec__.name, "--first-batch", Path(scratch, "data")]
            time.sleep(2)  # The list of a folder that has just changed is not cached.
            for state in ("new", "cached"):
                run = measure(command, {"XDG_CACHE_HOME": scratch})
                seconds, imported, rank, worker = json.loads(run.output.splitlines()[-1])
                memory = f"{rank - imported:,.0f} | {run.peak_mib - imported:,.0f} | {worker:.0f}"
                print(f"| {count:,} | {state} | {seconds:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()

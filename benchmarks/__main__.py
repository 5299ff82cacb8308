"""Reruns the benchmarks of docs/performance.md beside their peers, one after another.

python -m benchmarks CIFAR PHOTOS [NAME ...]

All of them take some three hours on two cores. Keep the machine idle meanwhile.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import ROOT


def commands(cifar: Path, photos: Path) -> dict[str, list[object]]:
    return {
        "record": ["record_recipe", cifar],
        "quick": ["quick_recipe", cifar],
        "resnet18": ["throughput", cifar],
        "resnet50": ["throughput", "--arch", "resnet50", "--batch-size", 8, "--steps", 4],
        "kernels": ["kernels"],
        "slow-link": ["slow_link"],
        "recovery": ["recovery", cifar],
        "loading": ["loading", photos, "--rounds", 7, "--batches", 16],
        "gpu": ["photo_training", photos, "--steps", 40, "--epochs", 3],
        "index": ["large_index"],
        "table": ["large_table"],
        "audit": ["audit_scaling"],
        "head": ["sharded_head"],
        "millions": ["millions"],
        "projection": ["projection"],
    }


def main() -> int:
    known = list(commands(Path(), Path()))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cifar", type=Path, help="CIFAR-10")
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(known)}")
    options, failed = parser.parse_args(), []
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    chosen = options.names or [n for n in known if n != "gpu" or shutil.which("nvidia-smi")]
    for name in chosen:
        module, *arguments = commands(options.cifar.resolve(), options.photos.resolve())[name]
        words = ["-m", f"benchmarks.{module}", *map(str, arguments)]
        print(f"\n## {name}: python {' '.join(words)}\n", flush=True)
        if subprocess.run([sys.executable, *words], cwd=ROOT).returncode:
            failed.append(name)
    if failed:
        print(f"\nThese failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

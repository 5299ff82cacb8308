"""The share of its speed that a run keeps under `ringdance launch`, when ranks keep being killed.

python -m benchmarks.recovery data [--kills 3] [--every 120]

The unbroken speed is that of the same run's median step, which has no checkpoint and no restart in
it. So a drift of the machine cancels, and all that the launch adds counts against it.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import describe_machine, spread
from ringdance.runs.records import read_records
from ringdance.runs.restarts import read_restarts

_RANKS, _BATCH = 2, 32


def _kill_rank(launch: psutil.Process, number: int) -> None:
    for process in launch.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get("OMPI_COMM_WORLD_RANK") == str(number):
                process.kill()
                return
    raise SystemExit(f"Rank {number} is not running. Give the job more time with --every.")


def _latest_step(run: Path) -> int:
    records = read_records(run / "metrics.jsonl")
    return records[-1]["step"] if records else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--every", type=float, default=120, help="seconds between kills")
    options = parser.parse_args()

    print(describe_machine())
    print("| Killed rank | Steps kept | Seconds lost | Share of the unbroken speed |")
    print("|---|---|---|---|", flush=True)
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        words = f"launch -np {_RANKS} -- -a resnet18 -b {_BATCH} --precision auto --log-every 1"
        command = [str(Path(sys.executable).with_name("ringdance")), *words.split()]
        command += [str(options.data), "--val-every", "100", "--out", str(run)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            try:
                while _latest_step(run) < 30 and job.poll() is None:
                    time.sleep(1)
                for kill in range(options.kills):
                    first = _latest_step(run)
                    _kill_rank(psutil.Process(job.pid), kill % _RANKS)
                    time.sleep(options.every)
                    records = [r for r in read_records(run / "metrics.jsonl") if r["step"] > first]
                    speed = statistics.median(record["images_per_second"] for record in records)
                    shares.append(len(records) * _RANKS * _BATCH / options.every / speed)
                    lost = read_restarts(run)[-1]["seconds_lost"]
                    cells = f"{kill % _RANKS} | {len(records)} | {lost:.1f} | {shares[-1]:.1%}"
                    print(f"| {cells} |", flush=True)
            finally:
                job.terminate()
    print(f"\nIt keeps {spread(shares, '.1%')}.")


if __name__ == "__main__":
    main()

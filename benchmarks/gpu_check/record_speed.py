"""The training time of cifar-94, beside the newest record's schedule in compiled PyTorch.

Both are timed at their steady speed, so neither counts its start-up, compiling or validation.
"""

import itertools
import json
import math
import re
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check.trial import Finding, Trial, read_summary


def of_peer(trial: Trial) -> Finding:
    flags = trial.choose("--precision fp16 --compile", in_rehearsal="--batch-size 4 --steps 1")
    command = [sys.executable, "-m", "benchmarks.record_peer", "e1", "--device", trial.device]
    subprocess.run([*command, "--no-test", *flags.split()], check=True)
    seconds = float(re.findall(r"training_seconds=([\d.]+)", trial.output())[-1])
    (trial.shared / "peer-seconds").write_text(str(seconds))
    return Finding(True, f"It trains for {seconds:.2f} s.", {"seconds": seconds})


def of_ringdance(trial: Trial, flags: str) -> Finding:
    """A slow trainer does not fail."""
    import torch._dynamo

    torch._dynamo.reset()  # Earlier networks would count against the limit on recompilations.
    images = trial.choose(on_gpu=50_000, in_rehearsal=8)
    more = trial.choose(f"--log-every 4 {flags}", "--log-every 1 --global-batch-size 4 --epochs 2")
    noise = f"--dataset synthetic --synthetic-samples {images} --image-size 32"
    trial.train(f"{noise} --recipe cifar-94 --tta none {more} --out run")
    records = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    # An epoch's median passes over the step in which a new size is compiled.
    rates = [
        statistics.median(record["images_per_second"] for record in of_epoch)
        for _, of_epoch in itertools.groupby(records, lambda record: math.ceil(record["epoch"]))
    ]
    run = read_summary("run")
    per_epoch = run["steps"] * run["global_batch_size"] / len(rates)
    values = {"seconds": sum(per_epoch / rate for rate in rates)}
    detail = f"It trains for {values['seconds']:.2f} s"
    peers_file = trial.shared / "peer-seconds"
    if peers_file.exists():
        values["ratio"] = float(peers_file.read_text()) / values["seconds"]
        detail += f", at {values['ratio']:.2f} times the peer's speed"
    return Finding(True, f"{detail}.", values)

"""ResNet-50's speed under ringdance, stock Horovod and a tuned DDP loop.

Each trainer runs one long epoch, so that no round counts the refilling of a loader. Its first
round only warms up.
"""

import json
import re
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.parts import HOROVODRUN, TORCHRUN
from benchmarks.gpu_check.pictures import write_imagenet_sized
from benchmarks.gpu_check.processes import launcher_words
from benchmarks.gpu_check.trial import Finding, Trial
from benchmarks.measure import ROOT, spread
from benchmarks.photographs import lay_out
from ringdance.runtime.cpu import usable_cpus

_PEER_ENGINES = {"tuned DDP": "ddp", "stock Horovod": "horovod"}


class _Job(NamedTuple):
    """What all three trainers get. `batch_size` and `workers` are per rank, `steps` per round."""

    arch: str
    classes: int
    ranks: int
    batch_size: int
    workers: int
    steps: int
    rounds: int
    compiled: bool = False

    @property
    def total_steps(self) -> int:
        return (1 + self.rounds) * self.steps

    @property
    def image_count(self) -> int:
        return (self.total_steps + 1) * self.ranks * self.batch_size


def _job(trial: Trial, ranks: int) -> _Job:
    if trial.is_rehearsal:
        return _Job("regnet_x_400mf", 2, ranks, batch_size=2, workers=1, steps=2, rounds=2)
    workers = max(1, usable_cpus() // ranks - 1)
    return _Job("resnet50", 200, ranks, 256, workers, steps=45 // ranks, rounds=3)


def _jpegs(trial: Trial, job: _Job) -> Path:
    """Class folders of links to a few files, which therefore lie in the page cache."""
    originals, data = trial.shared / "originals", trial.shared / f"jpegs-{job.ranks}"
    if not originals.exists():
        write_imagenet_sized(originals, job.classes)
    if not data.exists():
        lay_out(originals, data, job.image_count)
    return data


def _ringdance_command(trial: Trial, job: _Job, data: Path | None) -> list[str]:
    if data:
        source = [str(data), "-j", str(job.workers)]
    else:
        noise = f"--num-classes {job.classes} --synthetic-samples {job.image_count}"
        source = f"--dataset synthetic {noise}".split()
    precision = trial.choose(on_gpu="bf16", in_rehearsal="fp32")
    flags = (
        f"--recipe imagenet -a {job.arch} -b {job.batch_size} --precision {precision} --lr 0.01 "
        f"--log-every {job.steps} --stop-after-steps {job.total_steps} --device {trial.device} "
        "--cpu-kernels off --share-gpu --out run"
        f"{' --compile' if job.compiled else ''}"
    )
    script = str(ROOT / "main_horovod.py")
    return [*launcher_words(HOROVODRUN, job.ranks), script, *source, *flags.split()]


def _ringdance_rates(job: _Job) -> list[float]:
    records = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [record["images_per_second"] for record in records if record["step"] > job.steps]


def _peer_command(trial: Trial, job: _Job, data: Path | None, engine: str) -> list[str]:
    launcher = HOROVODRUN if engine == "horovod" else TORCHRUN
    flags = (
        f"{engine} --device {trial.device} --arch {job.arch} --classes {job.classes} "
        f"--batch-size {job.batch_size} --workers {job.workers} --steps {job.steps} "
        f"--rounds {job.rounds}{' --compile' if job.compiled else ''}"
    )
    source = ["--data", str(data)] if data else []
    return [*launcher_words(launcher, job.ranks), "-m", "benchmarks.peers", *flags.split(), *source]


def resnet50(trial: Trial, trainer: str, images: str, ranks: str, compiled: str = "") -> Finding:
    """`images` is `noise`, which lies on the device, or `jpeg`. A slow trainer does not fail."""
    # Compiling for a CPU would take minutes, and show nothing about a GPU.
    job = _job(trial, int(ranks))._replace(compiled=bool(compiled) and not trial.is_rehearsal)
    data = _jpegs(trial, job) if images == "jpeg" else None
    if trainer in _PEER_ENGINES:
        subprocess.run(_peer_command(trial, job, data, _PEER_ENGINES[trainer]), check=True)
        rates = [float(rate) for rate in re.findall(r"images_per_second=([\d.]+)", trial.output())]
    else:
        subprocess.run(_ringdance_command(trial, job, data), check=True)
        rates = _ringdance_rates(job)
    if len(rates) != job.rounds:
        return Finding(False, f"It timed {len(rates)} rounds, and not {job.rounds}.")

    detail = f"{job.arch}: {spread(rates, ',.0f')} images/s"
    ratios = _ratios(trial.shared / f"medians-{ranks}.json", trainer, statistics.median(rates))
    detail += "".join(f", {ratio:.2f} x {peer}" for peer, ratio in ratios.items())
    shares_gpu = trial.shares_gpu(job.ranks)
    detail += ". The ranks share one GPU." if shares_gpu else "."
    values = {"images_per_second": rates, "ratios": ratios, "ranks_share_gpu": shares_gpu}
    return Finding(True, detail, job._asdict() | values)


def _ratios(peers_file: Path, trainer: str, median: float) -> dict[str, float]:
    """Stores a peer's median. For ringdance, returns its speed over that of each stored peer."""
    peers = json.loads(peers_file.read_text()) if peers_file.exists() else {}
    if trainer in _PEER_ENGINES:
        peers_file.write_text(json.dumps(peers | {trainer: median}))
        return {}
    return {peer: median / of_peer for peer, of_peer in peers.items()}

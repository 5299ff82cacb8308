"""That `ringdance bench` counts rightly. Its figures are never asserted."""

import json
import math
from pathlib import Path

import pytest
from PIL import Image

from ringdance.bench.advice import advise
from ringdance.bench.launching import launch_words
from ringdance.bench.projection import Link, fit_link, project
from ringdance.bench.results import collect
from tests.support.launch import ROOT
from tests.support.pictures import TINY


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("", [2]),
        pytest.param("", [1, 2], marks=pytest.mark.long),
        pytest.param("--launcher torchrun --strategy gossip", [2], marks=pytest.mark.long),
        pytest.param("--strategy zero --enable-model-parallel", [2], marks=pytest.mark.long),
    ],
)
def test_ranks_are_timed_and_plotted(tool, flags, ranks):
    counts = ",".join(map(str, ranks))
    shown = tool("bench -a lenet -b 4 --steps 2 --ranks", counts, flags).succeeded().out
    results = json.loads(Path("bench.json").read_text())
    rows = results["training"]
    assert [(row["ranks"], row["global_batch_size"]) for row in rows] == [(n, 4 * n) for n in ranks]
    for row in rows:
        parts = [row[f"{part}_seconds"] for part in ("data", "compute", "communication")]
        assert min(parts) >= 0 and sum(parts) == pytest.approx(row["step_seconds"])
        assert row["images_per_second"] * row["step_seconds"] == pytest.approx(4 * row["ranks"])
        assert row["efficiency"] == pytest.approx(rows[0]["step_seconds"] / row["step_seconds"])
        assert row["peak_host_mib"] > 100
    assert "synthetic" in shown and ("Projection" in shown) == bool(results["projection"])
    assert f"For this link, use {results['advice']['flags']}" in shown
    assert Image.open("bench.png").width > 500
    assert sorted(path.name for path in Path().iterdir()) == ["bench.json", "bench.png"]


@pytest.mark.slow
@pytest.mark.long
def test_the_input_alone_and_a_failing_launch(tool, photos):
    tool("bench", photos, TINY, "--workers 0,1 --steps 2 -o input.json").succeeded()
    rows = json.loads(Path("input.json").read_text())["input"]
    assert [(row["workers"], row["uses_workers"]) for row in rows] == [(0, True), (1, True)]
    tool("bench -a resnet19").refused("Did you mean")


def test_mistakes_are_refused_before_anything_runs(tool):
    tool("bench --epoch 3").refused("--epochs")
    tool("bench --launcher srun").refused("{ranks}")
    Path("bench.png").write_text("mine")
    tool("bench").refused("--overwrite")
    assert launch_words("srun -n {ranks}", 16)[:3] == ["srun", "-n", "16"]


def test_the_fit_finds_the_link_and_the_projection_follows_its_formula():
    timings = [(size, 1e-3 + 4 * 2e-5 + 1.5 * size / 1e9) for size in (1e3, 1e5, 1e7)]
    assert fit_link(timings, 8e-5, 4) == pytest.approx((2e-5, 1e9, 1e-3))
    assert fit_link([(1e3, 2), (1e6, 1)], 1e-5, 2) is None
    for bandwidth, hidden in ((1e9, 0.03 * 2 / 3 * 9 / 10), (1e12, math.inf)):
        row = project(Link(2e-5, bandwidth, 1e-3), 0.03, 10**8, 10**7)[-1]
        bucket = 18 * 2e-5 + 2 * 511 / 512 * 1e7 / bandwidth
        assert row["ranks"] == 512
        assert row["step_seconds"] == pytest.approx(0.031 + max(bucket, 10 * bucket - hidden))


@pytest.mark.parametrize(
    ("megabits", "flags"),
    [
        (100_000, "allreduce"),
        (1000, "gossip"),
        (200, "gossip --wire-bits 16"),
        (100, "gossip --wire-bits 8"),
        (20, "local --wire-bits 8 --local-steps 16"),
    ],
)
def test_the_advice_follows_the_link(megabits, flags):
    """40 MB of gradients beside a second of computing, on 4 ranks."""
    timings = [(size, 1e-4 + 1.5 * size * 8e-6 / megabits) for size in (1e3, 1e5, 1e7)]
    row = {"ranks": 4, "gradient_bytes": 4e7, "compute_seconds": 1.0, "data_seconds": 0}
    row |= {"allreduce_seconds": timings, "wire_seconds": 1e-4, "settings": {"bucket_mb": 8}}
    if megabits == 1000:
        row["compute_seconds"] = 0.5
    assert advise(row).flags == f"--strategy {flags}"
    assert advise(row | {"ranks": 1}) is None


def test_a_projection_starts_from_the_measured_efficiency():
    def row(ranks, seconds):
        times = {"step_seconds": seconds, "compute_seconds": 0.43, "data_seconds": 0}
        link = {"wire_seconds": 1e-6, "allreduce_seconds": [(1e3, 1e-5), (1e7, 1e-3)]}
        about = {"device": "cpu", "settings": {"bucket_mb": 8}, "versions": {}}
        job = {"ranks": ranks, "images_per_second": ranks / seconds, "gradient_bytes": 10**6}
        return times | link | about | job

    results = collect([row(1, 0.43), row(8, 1.0)], [])
    assert results["training"][-1]["efficiency"] == pytest.approx(0.43)
    steps = results["projection"]["steps"]
    assert steps[0]["ranks"] == 16
    assert all(0.42 < step["efficiency"] < 0.43 and step["step_seconds"] > 1 for step in steps)
    assert collect([row(512, 1.0)], [])["projection"] is None

"""Reading and comparing runs' folders."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

from ringdance.config.flags import parse_flags
from ringdance.training.run import run
from ringdance.training.step import TrainStep
from tests.support.launch import Outcome


def train(group, *arguments):
    """One run of the trainer, within ranks that are already started."""
    return run(parse_flags(Outcome.words(arguments)), group)


@contextlib.contextmanager
def watching_steps(action):
    """Calls `action(strategy, batch)` before each step."""
    step = TrainStep.step

    def watched(strategy, batch, rate):
        action(strategy, batch)
        return step(strategy, batch, rate)

    TrainStep.step = watched
    try:
        yield
    finally:
        TrainStep.step = step


def load(folder, name="last.pt"):
    return torch.load(Path(folder, name), weights_only=True)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def records(folder, kind=None):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if kind in (None, record["kind"])]


def logged_step(folder):
    """Of a run that may be going on."""
    metrics = Path(folder, "metrics.jsonl")
    lines = metrics.read_bytes().split(b"\n")[:-1] if metrics.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_close(first, second, tolerance):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def assert_same_weights(first, second, tolerance=1e-9):
    assert_close(load(first)["model"], load(second)["model"], tolerance)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert summary(first)["val"] == pytest.approx(summary(second)["val"], abs=1e-9)
    for one, other in zip(records(first), records(second), strict=True):
        assert (one["step"], one["lr"]) == (other["step"], other["lr"])
        assert one["train"] == pytest.approx(other["train"], abs=1e-9)


def assert_bit_equal(first, second):
    """In weights, optimizer state, each rank's own state, position, rates and scores."""
    one, other = load(first), load(second)
    for part in ("model", "optimizer", "ranks"):
        assert_close(one[part], other[part], 0)
    assert_close(one.get("powersgd"), other.get("powersgd"), 0)
    for part in ("progress", "loss_scale", "skipped_steps"):
        assert one[part] == other[part]
    logs = [[(r["step"], r["lr"], r.get("val")) for r in records(run)] for run in (first, second)]
    assert logs[0] == logs[1]

"""Reading and comparing runs' folders."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ringdance.config.flags import parse_flags
from ringdance.registry import CALLBACKS
from ringdance.training.run import run
from ringdance.training.step import TrainStep
from tests.support.launch import Outcome

_observers = []


def train(group, *arguments):
    """One run of the trainer, within ranks that are already started."""
    return run(parse_flags(with_observers(arguments)), group)


def with_observers(arguments):
    """The words of a command line that also names the callbacks of `observing`."""
    return Outcome.words([*arguments, *(f"--callbacks {name}" for name in _observers)])


@contextlib.contextmanager
def observing(**methods):
    """Gives each run that `train` or the fixture `call` starts a callback, such as `on_step`."""
    with CALLBACKS.holding(f"observer{len(_observers)}", SimpleNamespace(**methods)) as name:
        _observers.append(name)
        try:
            yield
        finally:
            _observers.pop()


def at_step(number, action):
    """Calls `action()` at the end of that step, before the ranks vote on stopping."""
    return observing(on_step=lambda run: run.step == number and action())


@contextlib.contextmanager
def before_each_step(action):
    """Calls `action(step, batch)`, to put a fault into a step. To watch one, use `observing`."""
    take_step = TrainStep.step

    def preceded(step, batch, lr):
        action(step, batch)
        return take_step(step, batch, lr)

    with mock.patch.object(TrainStep, "step", preceded):
        yield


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
    logged = ("step", "lr", "val", "test")
    logs = [[list(map(r.get, logged)) for r in records(run)] for run in (first, second)]
    assert logs[0] == logs[1]

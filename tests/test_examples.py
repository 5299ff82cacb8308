"""Each script in examples/ runs, and learns."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.launch import ROOT, horovodrun, launch
from tests.support.runs import records, summary

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(capsys):
    """Runs a script in this process, and returns what it printed."""

    def example(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return example


def percent(label, text):
    return float(re.search(rf"{label} ([\d.]+)%", text)[1])


@pytest.mark.slow
def test_an_own_network_and_data_set_learn_alone_and_under_horovodrun(example):
    assert percent("top-1:", example("own_network.py")) > 95
    Path("checkpoints/stripes").rename("alone")
    shown = launch(horovodrun(2), EXAMPLES / "own_network.py").succeeded().out
    assert shown.count("top-1: ") == 1
    assert summary("checkpoints/stripes")["world_size"] == 2
    assert percent("top-1:", shown) > 95


def test_an_own_loss_metric_and_callback_from_python_and_by_name(example, call, monkeypatch):
    assert percent("top-2:", example("own_loss_and_metric.py")) > 50
    monkeypatch.syspath_prepend(EXAMPLES)
    command = (EXAMPLES / "own_loss_and_metric.py").read_text().split('"""')[1]
    flags = command.partition("ringdance-train")[2].replace("\\", "")
    call(flags, "--epochs 1 --out run").succeeded()
    last = records("run")[-1]
    assert last["val"]["top1"] <= last["val"]["top2"] <= last["val"]["top5"]
    assert last["logged"] == {"bad_epochs": 0}


def test_a_student_learns_from_its_teacher(example):
    shown = example("distillation.py")
    assert percent("teacher:", shown) > 80
    assert percent("student:", shown) > 30


def test_a_sweep_prints_only_its_results_and_is_not_trained_twice(example):
    shown = example("sweep.py")
    slow, fast = (percent("top-1", line) for line in shown.splitlines())
    assert slow < fast
    logged = records("sweep/lr0.003-seed1")
    assert example("sweep.py") == shown
    assert records("sweep/lr0.003-seed1") == logged


def test_every_example_is_run():
    tests = Path(__file__).read_text()
    assert all(f'"{script.name}"' in tests for script in EXAMPLES.glob("*.py"))

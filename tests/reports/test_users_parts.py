"""The report on runs with a user's own network and data set."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

import ringdance
from ringdance.registry import NETWORKS
from ringdance.reports import page
from tests.support.pages import Page
from tests.support.runs import load, summary

MODULE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(1 * 8 * 12, num_classes))

def split(count):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 1, 8, 12, generator=generator), torch.arange(count) % 3)

def data():
    return split(24), split(10)

def loss(logits, targets):
    return nn.functional.cross_entropy(logits, targets, reduction="none")

def sureness(logits, targets):
    return logits.softmax(1).amax(1)
"""
REGISTERING = """
import ringdance
from torch import nn

ringdance.register_model("flat", lambda count: nn.Sequential(nn.Flatten(), nn.Linear(192, count)))
"""
SETTINGS = {"epochs": 1, "batch_size": 8, "workers": 0, "cpu_kernels": "off", "quiet": True}


@pytest.fixture
def mine(monkeypatch):
    """Trains the runs `named` and `objects`, and then forgets the user's module."""
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    Path("reported.py").write_text(MODULE)
    module = importlib.import_module("reported")
    named = {"model": "reported:Net", "dataset": "reported:data", "loss": "reported:loss"}
    ringdance.train(**named, metrics="reported:sureness", out="named", **SETTINGS)
    train, val = module.data()
    objects = {"model": module.Net(3), "loss": module.loss, "metrics": {"sure": module.sureness}}
    ringdance.train(
        train, val=val, **objects, optimizer=torch.optim.Adagrad, out="objects", **SETTINGS
    )
    del sys.modules["reported"]
    yield module
    sys.modules.pop("reported", None)


def wrong_images(module, run):
    """The names of the mistakes, the most confident first, by plain PyTorch."""
    model, (images, labels) = module.Net(3), module.split(10).tensors
    model.load_state_dict(load(run, "best.pt")["model"])
    confidences, answers = model(images).softmax(1).max(1)
    surest = confidences.argsort(descending=True).tolist()
    return [f"validation image {i}" for i in surest if answers[i] != labels[i]]


def shown_images():
    return [text for text in Page().texts if text.startswith("validation image ")]


def test_no_code_is_imported_unasked_and_the_page_names_the_flags(tool, mine):
    outcome = tool("report named objects").succeeded()
    for flags in ("add --plugin reported.", "add -a module:name --dataset module:name."):
        assert flags in outcome.err and flags in " ".join(Page().texts)
    assert all(row["Last top-1"].endswith("%") for row in Page().rows(0))
    tool("report named --plugin reported --curves-only --overwrite").succeeded()
    assert "reported" not in sys.modules


def test_the_flags_add_the_mistakes_of_the_runs_that_they_fit(tool, mine, lenet):
    assert "warning" not in tool("report named --plugin reported").succeeded().err
    assert shown_images() == wrong_images(mine, "named") != []
    lenet("--epochs 1 --out built-in")
    flags = "-a reported:Net --dataset reported:data --overwrite"
    assert "warning" not in tool("report named objects built-in", flags).succeeded().err
    expected = wrong_images(mine, "named") + wrong_images(mine, "objects")
    assert shown_images()[: len(expected)] == expected
    assert "of 101 validation images" in " ".join(Page().texts)


def test_a_registered_network_on_folders_needs_its_plugin(tool, call, photos, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("registering.py").write_text(REGISTERING)
    with monkeypatch.context() as patch:
        patch.setattr(NETWORKS, "_parts", {})
        flags = "--plugin registering -a flat --image-size 8 --epochs 1 -b 12 -j 0 --out run"
        call(photos, flags).succeeded()
        del sys.modules["registering"]
    monkeypatch.setattr(NETWORKS, "_parts", {})
    assert "add --plugin MODULE" in tool("report run").succeeded().err
    assert "registering" not in sys.modules
    tool("report run --plugin registering --overwrite").succeeded()
    del sys.modules["registering"]
    assert f"right on {summary('run')['val']['correct1']} of 15" in " ".join(Page().texts)


def test_flags_that_fit_no_run_are_refused(tool, mine):
    tool("report named --plugin absent").refused("There is no module absent")
    tool("report named -a reported:Other").refused("they have reported:Net")
    tool("report objects --dataset reported:absent").refused("has no absent")
    assert not Path("report.html").exists()

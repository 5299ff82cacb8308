"""What --recipe auto chooses. The device's speed is given, so that no test depends on a clock."""

import re
import sys

import pytest
import torch

import models
from models import hub
from ringdance.config.settings import Settings
from ringdance.data.readers.source import Source, find_files
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.auto import speed
from ringdance.training.auto.choosing import choose_backbone
from ringdance.training.auto.schedule import Counts, Method, choose_schedule
from ringdance.training.auto.speed import ImageSeconds
from tests.support.backbones import write_repository
from tests.support.labelled import write_labelled
from tests.support.pictures import TINY, write_splits
from tests.support.runs import assert_same_weights, load, records, summary

SPEEDS = {side: ImageSeconds(0.01, 0.03).times((side / 112) ** 2) for side in (56, 112, 224)}


METHODS = [Method("only"), *(Method("first", n, s) for n in range(2, 11) for s in (0.25, 1))]


@pytest.mark.parametrize(
    ("seconds", "side", "method"),
    [
        (1, 56, Method("only")),
        (12, 112, Method("only")),
        (42, 112, Method("only")),
        (45, 112, Method("first", 2, 0.25)),
        (100, 112, Method("first", 5, 0.25)),
        (170, 112, Method("first", 5, 1)),
        (400, 112, Method("first", 10, 1)),
        (700, 224, Method("first", 5, 1)),
        (10**6, 224, Method("first", 10, 1)),
    ],
)
def test_more_time_buys_epochs_then_blocks_then_size(seconds, side, method):
    chosen = choose_schedule(SPEEDS, METHODS, Counts(1000, 100, 0), seconds)
    assert (chosen.side, chosen.method) == (side, method)
    assert chosen.seconds <= seconds or seconds == 1


@pytest.mark.parametrize(
    ("rate", "expected"), [(1e7, "resnet18"), (1e10, "dinov2-small"), (1e14, "dinov2-base")]
)
def test_a_faster_device_gets_a_larger_backbone(photos, monkeypatch, rate, expected):
    pytest.importorskip("transformers")
    HEARTBEAT.reset()
    monkeypatch.setattr(hub, "download", lambda source: None)
    monkeypatch.setattr(speed, "multiply_adds_per_second", lambda device: rate)
    arguments = find_files(Source(photos)), 1, torch.device("cpu")
    assert expected in choose_backbone({}, *arguments).settings["weights"]
    assert "weights" not in choose_backbone({"arch": "resnet50"}, *arguments).settings
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs the extra [transformers]" in choose_backbone({}, *arguments).notes[0]


@pytest.fixture
def auto(call):
    write_repository("repo")
    return lambda *flags: call(*flags, "--recipe auto --weights repo --precision fp32").succeeded()


def test_with_time_it_probes_tunes_and_balances_and_its_config_repeats_it(auto, call, tool):
    write_labelled("data")
    outcome = auto("data/one.csv --out run")
    assert "auto chose a probe and then 10 epochs of fine-tuning at 32 px" in outcome.out
    assert "auto chose --class-balance sampler" in outcome.out
    settings = Settings(**load("run")["settings"])
    assert (settings.resize_mode, settings.best_metric) == ("squash", "balanced_accuracy")
    assert len(records("run", "epoch")) == 11 and summary("run")["best"]["value"] == 100
    call("--config run/config.toml --out again").succeeded()
    assert_same_weights("run", "again", 0)
    tool("report run").succeeded()


def test_a_slow_device_or_few_images_get_a_probe(auto, photos, monkeypatch):
    assert "auto chose a probe at" in auto(write_splits("few", train=4), "--out few-run").out
    assert summary("few-run")["steps"] == 1
    monkeypatch.setattr(speed, "network_seconds", lambda *_: ImageSeconds(10, 30))
    assert "auto chose a probe at" in auto(photos, "--dry-run").out
    assert "nothing fits --time-limit" in auto(photos, "--dry-run --time-limit 5m").out
    assert "a probe and then 10 epochs" in auto(photos, "--dry-run --time-limit 9h").out


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--epochs 3 --image-size 24", "a probe and then 3 epochs of fine-tuning at 24 px"),
        ("--epochs 3", "drop_path = 0.0"),
        ("--epochs 5", "classifier_lr_factor = 2.0"),
        ("--probe off", "chose 10 epochs of fine-tuning"),
        ("--ema-decay 0.9", "chose 10 epochs of fine-tuning"),
        ("--freeze backbone", "chose a probe at"),
        ("--resize-mode pad", 'resize_mode = "pad"'),
    ],
)
def test_typed_settings_stay(auto, photos, flags, phrase):
    assert phrase in auto(photos, "--dry-run", flags).out


def test_training_from_scratch_on_a_small_folder_points_to_auto(call, photos, cifar):
    note = r"from scratch on only 36 images; --recipe auto"
    assert re.search(note, call(photos, TINY, "--dry-run").succeeded().out)
    assert "from scratch" not in call(cifar, "-a lenet --dry-run").succeeded().out


@pytest.mark.parametrize(
    ("arch", "phrase"),
    [
        ("timm:levit_128s", "chose 2 epochs of fine-tuning at 224 px"),
        ("squeezenet1_1", "chose 2 epochs of fine-tuning at 56 px"),
    ],
)
def test_networks_that_take_one_size_or_no_probe(call, photos, monkeypatch, arch, phrase):
    monkeypatch.setattr(speed, "network_seconds", lambda *_: ImageSeconds(100, 300))
    torch.save(models.create_model(arch, 5).state_dict(), "weights.pt")
    flags = "--recipe auto --weights weights.pt --dry-run --precision fp32 -a"
    assert phrase in call(photos, flags, arch).succeeded().out

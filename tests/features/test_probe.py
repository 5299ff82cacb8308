"""Runs with --recipe probe, and the cache of their features."""

import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torchvision.datasets import ImageFolder

import ringdance
from parallel import SoloGroup
from ringdance.features.backbone import Backbone
from ringdance.runtime.heartbeat import HEARTBEAT
from tests.support.backbones import from_hub, write_repository
from tests.support.labelled import write_labelled
from tests.support.launch import mpirun, on_ranks
from tests.support.pictures import cut_short, picture
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    load,
    records,
    summary,
    train,
)

PROBE = "--recipe probe --weights repo --val-batch-size 4 --precision fp32"
TUNING = "--recipe finetune --weights repo --global-batch-size 6 --epochs 2 --precision fp64"


@pytest.fixture(autouse=True)
def repository():
    return write_repository("repo")


def cached(outcome):
    """For each split, its images and how many of them were cached."""
    found = re.findall(r"features  (\d+) \w+ images, (\d+) of", outcome.succeeded().out)
    return [tuple(map(int, pair)) for pair in found]


def test_a_probe_is_an_ordinary_run_that_needs_its_repository_no_more(call, tool, photos):
    first = ringdance.models.read_weights("repo").state
    call(photos, PROBE, "--test-fraction 0.2 --out run").succeeded()
    shutil.rmtree("repo")
    stored, scores = load("run", "best.pt")["model"], summary("run")
    assert_close({key: stored[key] for key in first}, first, 0)
    assert scores["status"] == "finished" and scores["test"]["top1"] == 100
    assert [record["train"]["top1"] for record in records("run")] == [100]

    call("-e --resume run --out scored").succeeded()  # This runs the whole network on the images.
    assert summary("scored")["val"] == pytest.approx(scores["val"], abs=1e-4)
    assert "nothing was left to train" in call("--resume run").succeeded().out
    answers = ringdance.predict("run", photos / "val")
    assert all(found.label == Path(found.path).parent.name for found in answers)
    for command in (
        "export run -o model.onnx",
        "export run -o model.pt2",
        "report run",
        "runs run",
    ):
        tool(command).succeeded()
    assert "transformers:dinov2 " in tool("runs run").out
    tuned = call(photos, "--recipe finetune --weights run --epochs 1 --out tuned").succeeded()
    assert "classes are matched by name" in tuned.out and "layer decay 0.75" in tuned.out
    assert summary("tuned")["val"]["top1"] == 100


def test_config_toml_repeats_a_probe(call):
    write_labelled("data")
    call("data/many.csv --multi-label", PROBE, "--out run").succeeded()
    call("--config run/config.toml --out again").succeeded()
    assert_same_weights("run", "again", 0)
    assert len(load("run")["thresholds"]) == 3


def test_the_cache_follows_files_weights_and_preprocessing(call, own_photos, list_cache):
    def probe(*flags):
        return cached(call(own_photos, PROBE, "--out run --overwrite", *flags))

    assert probe() == [(36, 0), (15, 0)]
    shutil.copytree("run", "first")
    assert probe() == [(36, 36), (15, 15)]
    assert_same_weights("first", "run", 0)
    assert probe("--val-fraction 0.25 --seed 1")[:2] == [(27, 27), (9, 9)]

    changed = own_photos / "train/ant/0_00.jpg"
    before = changed.stat()
    picture(99).save(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert probe() == [(36, 35), (15, 15)]
    for flags in ("--image-size 24", "--resize-mode squash", "--mean 0.1,0.1,0.1"):
        assert probe(flags) == [(36, 0), (15, 0)]

    for part in list_cache.parent.glob("features-1/*/*"):
        part.write_bytes(part.read_bytes()[:-4] + b"oops")
    assert probe() == [(36, 0), (15, 0)]
    write_repository("repo", seed=1)
    assert probe() == [(36, 0), (15, 0)]


def test_an_interrupted_probe_goes_on_from_its_features(call, photos, monkeypatch, tmp_path):
    compute, calls = Backbone.features, []

    def interrupting(backbone, inputs):
        calls.append(len(inputs))
        if len(calls) == 3:
            HEARTBEAT.stop_cause = "SIGTERM"
        return compute(backbone, inputs)

    with mock.patch.object(Backbone, "features", interrupting):
        assert call(photos, PROBE, "--out run").code == 75
        assert cached(call("--resume run")) == [(36, 12), (15, 0)]
    assert sum(calls) == 36 + 15
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    uncached = call(photos, PROBE, "--cpu-kernels off --out unbroken").succeeded()
    assert uncached.err.count("features cannot be kept") == 1
    assert_bit_equal("run", "unbroken")


def test_broken_images_are_left_out(call, own_photos):
    for name in ("train/bee/1_03.jpg", "val/ant/0_00.jpg"):
        cut_short(own_photos / name)
    outcome = call(own_photos, PROBE, "--out run")
    assert cached(outcome) == [(35, 0), (14, 0)] and "1_03.jpg is passed over" in outcome.err
    assert summary("run")["val"]["correct1"] == 14


def test_images_in_memory_and_datasets_are_probed(call, cifar, photos):
    assert cached(call(cifar, PROBE, "--val-batch-size 200")) == [(530, 0), (101, 0)]
    assert cached(call(cifar, PROBE, "--val-batch-size 200")) == [(530, 530), (101, 101)]
    splits = [ImageFolder(photos / name) for name in ("train", "val")]
    result = ringdance.train(splits[0], val=splits[1], recipe="probe", weights="repo")
    assert result.summary["val"]["top1"] == 100


@pytest.mark.parametrize("flags", ["--epochs 3", "--lr 0.3", "--flip random", "--strategy gossip"])
def test_settings_of_training_are_refused(call, photos, flags):
    call(photos, PROBE, flags).refused(flags.split()[0], "no effect on a probe")


def test_the_recipe_of_a_probe_does_not_fine_tune(call, photos):
    call(photos, PROBE, "--probe first").refused("--recipe finetune")


def test_a_network_with_two_classifiers_is_refused(call, photos):
    flags = "--recipe probe -a timm:deit_tiny_distilled_patch16_224 --no-pretrained --image-size 32"
    call(photos, flags).refused("cannot be probed")
    assert not Path("checkpoints").exists()


def test_a_probe_that_comes_first_is_epoch_0_and_resumes_exactly(call, photos):
    flags = [photos, TUNING, "--probe first"]
    call(flags, "--out unbroken").succeeded()
    call(flags, "--out resumed --stop-after-steps 0").succeeded()
    call("--resume resumed --stop-after-steps 2").succeeded()
    call("--resume resumed").succeeded()
    assert_bit_equal("resumed", "unbroken")
    assert [record["epoch"] for record in records("unbroken", "epoch")] == [0, 1, 2]

    call(flags, "--lr 3 --best-metric loss --out ruined").succeeded()
    assert summary("ruined")["best"]["epoch"] == 0
    call("-e --resume ruined/best.pt --out scored").succeeded()
    assert summary("scored")["val"] == pytest.approx(records("ruined")[0]["val"])


def test_finetune_suits_a_transformer_unless_a_rate_is_typed(call, photos):
    def settings(*flags):
        text = call(photos, "--recipe finetune --dry-run", *flags).succeeded().out
        found = dict(re.findall(r"^(\w+) = (.*)", text, re.MULTILINE))
        return [float(found[name]) for name in ("peak_lr", "layer_decay", "drop_path")]

    assert settings("--weights repo") == [1e-4, 0.75, 0.1]
    assert settings("--weights repo --optimizer sgd")[1:] == [1, 0]
    assert settings("--weights repo --lr 0.002") == [0.002, 1, 0]
    assert settings("--weights", write_repository("convolutional", "resnet")) == [5e-4, 1, 0]


RUNS = {
    "probe": f"{PROBE} --precision fp64 --test-fraction 0.2",
    "first": f"{TUNING} --probe first --drop-path 0 --tune-blocks 1",
    "zero": f"{TUNING} --strategy zero --drop-path 0",
    "shards": f"{TUNING} --enable-model-parallel --drop-path 0",
    "frozen": f"{TUNING} --weights convolutional --freeze backbone",
}


def probe_and_tune(group, photos):
    os.environ["XDG_CACHE_HOME"] += f"/{group.size}"
    for name, flags in RUNS.items():
        train(group, Path(photos), flags, f"--out {name}-{group.size}")
    if group.size > 1:
        for strategy in ("gossip", "powersgd"):
            train(
                group, Path(photos), TUNING, f"--probe first --strategy {strategy} --out {strategy}"
            )


@pytest.mark.slow
def test_three_ranks_probe_and_tune_as_one_does(photos):
    backbone = ringdance.models.read_weights(str(write_repository("convolutional", "resnet"))).state
    probe_and_tune(SoloGroup(), photos)
    on_ranks(mpirun(3), probe_and_tune, photos).succeeded()
    for name in RUNS:
        assert_same_weights(f"{name}-1", f"{name}-3", 1e-7)
        assert summary(f"{name}-3")["val"] == pytest.approx(summary(f"{name}-1")["val"])
    assert summary("probe-3")["test"] == pytest.approx(summary("probe-1")["test"])
    for strategy in ("gossip", "powersgd"):
        assert summary(strategy)["steps"] == 12 and summary(strategy)["val"]["top1"] == 100
    frozen = load("frozen-3")
    for key in backbone.keys() - frozen["optimizer"].keys():
        assert_close(frozen["model"][key], backbone[key].to(frozen["model"][key].dtype), 1e-12)
    assert all("classifier" in key for key in frozen["optimizer"])


def test_the_published_dinov2_is_the_default(call, photos):
    from_hub("facebook/dinov2-small")
    call(photos, "--recipe probe --image-size 28 --out run").succeeded()
    steps = load("run")["preprocessing"]
    assert (steps["resize"], steps["interpolation"]) == (32, "bicubic")
    assert load("run")["model"]["network.classifier.weight"].shape == torch.Size([3, 768])
    assert summary("run")["val"]["top1"] > 60

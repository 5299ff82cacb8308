"""Runs that start from --weights or --pretrained: their classes and their preprocessing."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

import models
from tests.support.deep_pictures import GREY, tiff
from tests.support.imagenet_files import WNIDS
from tests.support.pictures import CLASSES, TINY, write_splits
from tests.support.runs import assert_close, load, summary

NO_STEP = "-b 6 --stop-after-steps 0 --out run"


def lenet_file(rows, favourite=0):
    """Weights that always answer `favourite`."""
    state = models.create_model("lenet", rows, seed=9).state_dict()
    state["classifier.bias"][favourite] = 100
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "w.pth")
    return state


def test_with_other_classes_the_classifier_is_made_anew_and_the_run_says_so(call, photos):
    state = lenet_file(1000)
    assert "made anew" in call(photos, "-a lenet --weights w.pth", NO_STEP).succeeded().out
    saved = load("run")
    assert saved["model"].pop("classifier.weight").shape == (3, 84)
    assert not saved["model"].pop("classifier.bias").any()
    assert_close(saved["model"], {k: v for k, v in state.items() if "classifier" not in k}, 0)
    call(photos, "-a lenet --weights w.pth -e").refused("1,000 classes", "ant, bee, cat")

    Path("w.pth").unlink()  # A resume needs the file no more, and cannot take another.
    call(photos, "--weights w.pth --auto-resume --out run --stop-after-steps 1").succeeded()
    call("--resume run --weights other.pth").refused("--weights", "cannot change")


@pytest.mark.parametrize("names", [WNIDS, ["0", "65", "999"]])
def test_a_subset_of_imagenet_is_scored_by_imagenets_indices(call, names):
    data = write_splits("data", train=1, val=1, classes=names)
    shutil.copy(next(data.glob(f"val/{names[1]}/*")), data / "val" / names[1] / "second.jpg")
    for favourite, correct in ((65, 2), (999, 1), (1, 0)):
        lenet_file(1000, favourite)
        call(data, "-a lenet --weights w.pth -e --out", favourite).succeeded()
        assert summary(str(favourite))["val"]["correct1"] == correct


def test_a_runs_weights_bring_their_class_order_network_and_preprocessing(call, cifar):
    call(cifar, "-a quicknet --epochs 1 --out first").succeeded()
    saved = load("first")
    data = write_splits("data", 2, 1, classes=saved["classes"])
    saved["classes"].reverse()
    torch.save(saved, "reversed.pt")
    assert "matched by name" in call(data, "--weights reversed.pt", NO_STEP).succeeded().out
    for key in ("classes", "preprocessing"):
        assert load("run")[key] == saved[key]
    assert_close(load("run")["model"], saved["model"], 0)


def test_published_preprocessing_beats_the_recipe_and_typed_settings_beat_it(call, cifar):
    Path("repo").mkdir()
    save_file(models.create_model("lenet", 1000).state_dict(), "repo/model.safetensors")
    published = {"input_size": [3, 80, 80], "crop_pct": 0.8, "interpolation": "bicubic"}
    published |= {"mean": [0.5, 0.4, 0.3], "std": [0.1, 0.2, 0.3]}
    config = {"architecture": "lenet", "num_classes": 1000, "pretrained_cfg": published}
    Path("repo/config.json").write_text(json.dumps(config))

    def preprocessing(flags):
        call(cifar, "-a lenet --weights repo --overwrite", flags, NO_STEP).succeeded()
        steps = load("run")["preprocessing"]
        return steps["crop"], steps["resize"], steps["interpolation"], steps["mean"]

    assert preprocessing("--recipe finetune") == (80, 100, "bicubic", [0.5, 0.4, 0.3])
    assert preprocessing("--image-size 40 --mean 0,0,0") == (40, 50, "bicubic", [0, 0, 0])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_published_crop_mode_that_is_not_followed_is_named(call, cifar, mode):
    Path("repo").mkdir()
    save_file(models.create_model("lenet", 10).state_dict(), "repo/model.safetensors")
    published = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.2] * 3, "crop_mode": mode}
    config = {"architecture": "lenet", "pretrained_cfg": published}
    Path("repo/config.json").write_text(json.dumps(config))
    warnings = call(cifar, "-a lenet --weights repo -e").succeeded().err
    assert warnings.count(f"crop mode '{mode}'") == (mode != "center")


def test_a_published_crop_that_is_larger_than_the_image_is_named(call, cifar):
    flags = argparse.Namespace(model="lenet", img_size=32, crop_pct=1.15, mean=None, std=None)
    state = models.create_model("lenet", 10, "large").state_dict()
    torch.save({"args": flags, "state_dict": state}, "w.pth")
    assert "a crop_pct above 1" in call(cifar, "-a lenet --weights w.pth -e").succeeded().err


@pytest.mark.parametrize(("crop_mode", "resize_mode"), [("squash", "squash"), ("border", "pad")])
def test_a_timm_checkpoint_brings_its_preprocessing(call, photos, crop_mode, resize_mode):
    flags = argparse.Namespace(
        model="lenet", img_size=None, input_size=[3, 40, 64], crop_pct=1.0, crop_mode=crop_mode
    )
    vars(flags).update(interpolation="bilinear", mean=[0.5], std=None)
    state = models.create_model("lenet", 3, "large", seed=9).state_dict()
    wrapped = {f"net.model.{key}": value for key, value in state.items()}
    torch.save({"arch": "lenet", "version": 2, "args": flags, "state_dict": wrapped}, "w.pth")
    outcome = call(photos, "-a lenet --weights w.pth", NO_STEP).succeeded()
    steps = load("run")["preprocessing"]
    assert (steps["crop"], steps["image_width"], steps["resize_mode"]) == (40, 64, resize_mode)
    assert (steps["mean"], steps["interpolation"]) == ([0.5] * 3, "bilinear")
    assert_close(load("run")["model"], state, 0)
    assert "where they are silent: std (0.229, 0.224, 0.225)" in outcome.out
    assert "leaves std to timm's defaults for lenet" in outcome.err
    assert ("borders of the colour (128, 128, 128)" in outcome.err) == (crop_mode == "border")


def test_finetune_starts_from_torchvisions_weights(call, photos, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    state = torchvision.models.resnet18().state_dict()
    torch.save(state, cache / Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name)
    call(photos, "--recipe finetune --image-size 32", NO_STEP).succeeded()
    saved = load("run")
    assert torch.equal(saved["model"]["conv1.weight"], state["conv1.weight"])  # The large stem.
    assert (saved["classes"], saved["preprocessing"]["resize"]) == (list(CLASSES), 37)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-a quicknet --weights w.pth", "quicknet"),
        ("--weights nowhere.pth", "nowhere.pth"),
        ("--weights w.pth --pretrained", "Keep one"),
        ("--pretrained", "lenet"),
        ("-e", "--weights"),
    ],
)
def test_mistakes_in_weights_write_nothing(call, photos, flags, phrase):
    lenet_file(3)
    call(photos, TINY, flags, "--out run").refused(phrase)
    assert not Path("run").exists()


@pytest.mark.parametrize("arch", ["timm:test_resnet", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_networks_outside_the_zoo_train_and_resume(call, photos, arch):
    call(photos, TINY, "--image-size 64 --stop-after-steps 1 -a", arch).succeeded()
    call("--resume --stop-after-steps 2").succeeded()
    assert summary(f"checkpoints/folder-{arch.replace(':', '-')}")["steps"] == 2


def test_a_runs_pixel_range_is_taken_for_evaluation_and_measured_anew_for_training(call):
    for folder, top in (("scans", 4095), ("other", 16383)):
        for name in CLASSES:
            Path(folder, name).mkdir(parents=True)
            for number in range(3):
                Path(folder, name, f"{number}.tif").write_bytes(tiff((GREY * top).astype("u2")))
    call("scans", TINY, "--stop-after-steps 0 --out first").succeeded()
    assert load("first")["preprocessing"]["pixel_range"] == [0, 4095]
    assert "from 0 to 4095" in call("other --weights first -e").succeeded().out
    call("other --weights first", NO_STEP).succeeded()
    assert load("run")["preprocessing"]["pixel_range"] == [0, 16383]

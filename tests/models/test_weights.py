import argparse
import json
import os
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch.optim.swa_utils import AveragedModel

import models
from models import ModelError, Weights
from models.meta import on_meta
from models.registry import create_meta_model

STATE = models.create_model("lenet", 10, seed=1).state_dict()
STALE = models.create_model("lenet", 10, seed=2).state_dict()
PREPROCESSING = {
    "image_size": 32,
    "resize": 36,
    "interpolation": "bicubic",
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2, 0.2, 0.2],
}


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def averaged(updates):
    model = AveragedModel(models.create_model("lenet", 10, seed=1 if updates else 2))
    model.n_averaged.fill_(updates)
    return model.state_dict()


def ringdance_checkpoint(state):
    return {
        "format_version": 1,
        "model": state,
        "model_ema": STALE,
        "settings": {"arch": "lenet", "stem": "small"},
        "classes": list("abcdefghij"),
        "preprocessing": PREPROCESSING | {"antialias": True},
    }


def read(content, **options):
    torch.save(content, "weights.pth.tar", **options)
    return models.read_weights("weights.pth.tar")


def refusal(source):
    with pytest.raises(ModelError) as caught:
        models.read_weights(str(source))
    cause, remedy = str(caught.value).split("\n")
    return f"{cause} {remedy}"


def assert_same(state, expected=STATE):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0)


TORCHVISION_ARGS = argparse.Namespace(model="resnet50", output_dir=Path("out"))
CHECKPOINTS = {
    "bare": (prefixed("_orig_mod.module."), None),
    "examples": ({"state_dict": prefixed("module."), "arch": "vgg16", "epoch": 3}, "vgg16"),
    "numpy metric": ({"state_dict": STATE, "best_acc1": np.float32(7), "arch": "my_net"}, None),
    "horovod": ({"model": STATE, "optimizer": {"state": {}, "param_groups": []}}, None),
    "kuangliu": ({"net": prefixed("module."), "acc": 93.0}, None),
    "torchvision": ({"model": STATE, "args": TORCHVISION_ARGS}, "resnet50"),
    "torchvision ema": ({"model": STALE, "model_ema": averaged(5)}, None),
    "ema before its first update": ({"model": STATE, "model_ema": averaged(0)}, None),
    "timm": ({"state_dict": STATE, "arch": "resnet18.a1_in1k", "version": 2}, "resnet18"),
    "timm's own vgg": ({"state_dict": STATE, "arch": "vgg16", "version": 2}, "timm:vgg16"),
    "timm ema": ({"state_dict": STALE, "state_dict_ema": STATE, "arch": "dla34"}, "dla34"),
}


@pytest.mark.parametrize("writer", CHECKPOINTS)
@pytest.mark.parametrize("is_zip", [True, False])
def test_other_trainers_checkpoints(writer, is_zip):
    content, arch = CHECKPOINTS[writer]
    weights = read(content, _use_new_zipfile_serialization=is_zip)
    assert_same(weights.state)
    assert (weights.arch, weights.classes, weights.preprocessing) == (arch, None, None)


def test_torchvisions_flags_give_the_preprocessing():
    flags = argparse.Namespace(val_crop_size=224, val_resize_size=232, interpolation="bilinear")
    preprocessing = read({"model": STATE, "args": flags}).preprocessing
    assert (preprocessing["image_size"], preprocessing["resize"]) == (224, 232)


def timm_checkpoint(model="resnet18", **flags):
    unset = dict.fromkeys(("img_size", "input_size", "crop_pct", "mean", "std"))
    flags = argparse.Namespace(**{"model": model, "interpolation": "", **unset, **flags})
    return {"arch": model, "version": 2, "args": flags, "state_dict": STATE}


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"model": "resnet18.tv_in1k"},
        {"model": "vit_tiny_patch16_224", "img_size": 96},
        {"img_size": 99, "input_size": [3, 160, 160], "crop_pct": 0.9, "mean": [0.5]},
        {"img_size": 64, "interpolation": "bilinear", "std": [0.1, 0.2, 0.3]},
    ],
)
def test_timms_flags_give_the_preprocessing_that_timm_makes_of_them(flags):
    timm, content = pytest.importorskip("timm"), timm_checkpoint(**flags)
    defaults = timm.get_pretrained_cfg(content["arch"]).to_dict()
    config = timm.data.resolve_data_config(vars(content["args"]), defaults)
    resize, crop, _, normalize = timm.data.create_transform(**config).transforms
    weights = read(content)
    assert weights.preprocessing == {
        "image_size": crop.size[0],
        "resize": resize.size,
        "interpolation": resize.interpolation.value,
        "mean": pytest.approx(normalize.mean.tolist()),
        "std": pytest.approx(normalize.std.tolist()),
    }
    assert (weights.stem, weights.warnings) == ("large", ())
    assert f"timm's defaults for {content['arch']}" in weights.notes[0]


def test_timms_flags_that_cannot_be_followed_are_named():
    assert "act_layer" in read(timm_checkpoint(model_kwargs={"act_layer": "gelu"})).warnings[0]
    assert read(timm_checkpoint(crop_mode="squash")).preprocessing["crop_mode"] == "squash"
    torch.save(timm_checkpoint(mean="grey"), "odd.pt")
    assert "preprocessing that cannot be read" in refusal("odd.pt")


@pytest.mark.parametrize("prefix", ["model.", "backbone.", "net.module.model.", "features.", "a_"])
def test_a_prefix_that_all_keys_share_makes_no_difference(prefix):
    model = models.create_model("lenet", 10)
    models.apply_weights(model, "lenet", read({"state_dict": prefixed(prefix)}), True)
    assert_same(model.state_dict())
    large = Weights("", prefixed(prefix, create_meta_model("resnet18", 37, "large").state_dict()))
    assert models.fit_weights(large, "resnet18", ["small", "large"], 32) == ("large", 37)


def test_entries_beside_a_prefixed_network_are_named():
    weights = read({"state_dict": prefixed("model.") | {"criterion.weight": torch.ones(10)}})
    with pytest.raises(models.ModelError, match=r"under 'model\.'.*entries: criterion\.weight\."):
        models.fit_weights(weights, "lenet", ["small"], 32)


@pytest.mark.parametrize("prefix", ["", "net.", "model.", "model.net."])
def test_a_users_network_may_have_a_shared_prefix_of_its_own(prefix):
    def network(count):
        return torch.nn.ModuleDict({"net": models.create_model("lenet", count)})

    weights, model = Weights("", prefixed(prefix)), network(10)
    with models.custom_networks({"mine:network": network}.get):
        assert models.fit_weights(weights, "mine:network", ["small"], 32) == ("small", 10)
        models.apply_weights(model, "mine:network", weights, keep_classifier=True)
    assert_same(model["net"].state_dict())


def test_half_precision_tensors_saved_on_cuda(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save({key: value.half() for key, value in STATE.items()}, "half.pt")
    assert b"cuda:3" in Path("half.pt").read_bytes()
    model = models.create_model("lenet", 10)
    models.apply_weights(model, "lenet", models.read_weights("half.pt"), keep_classifier=True)
    assert_same(model.state_dict(), {key: value.half().float() for key, value in STATE.items()})


def test_a_runs_folder_gives_its_best_model_else_its_last(tmp_path):
    assert "holds none of best.pt" in refusal(tmp_path)
    torch.save(ringdance_checkpoint(STALE), "last.pt")
    assert_same(models.read_weights(str(tmp_path)).state, STALE)
    torch.save(ringdance_checkpoint(STATE), "best.pt")
    weights = models.read_weights(str(tmp_path))
    assert_same(weights.state)
    assert (weights.arch, weights.stem, weights.classes) == ("lenet", "small", list("abcdefghij"))
    assert weights.preprocessing == PREPROCESSING
    later = PREPROCESSING | {"resize_mode": "pad", "image_width": 48, "pixel_range": [0, 4095]}
    content = ringdance_checkpoint(STATE) | {"format_version": 2, "preprocessing": later}
    assert read(content).preprocessing == later
    torch.save(ringdance_checkpoint(STATE) | {"format_version": 99}, "best.pt")
    assert "Update ringdance" in refusal(tmp_path)


def test_formats_are_recognised_by_content():
    safetensors.torch.save_file(STATE, "a.pt")
    torch.save(STATE, "b.safetensors")
    assert_same(models.read_weights("a.pt").state)
    assert_same(models.read_weights("b.safetensors").state)


def test_a_config_beside_the_file():
    def with_config(config):
        Path("config.json").write_text(json.dumps(config))
        return read(STATE)

    pretrained = {"input_size": [3, 32, 32], "test_input_size": [3, 48, 48], "crop_pct": 0.875}
    config = {"architecture": "resnet18", "pretrained_cfg": pretrained | PREPROCESSING}
    weights = with_config(config | {"label_names": ["cat", "dog"]})
    assert (weights.arch, weights.stem, weights.classes) == ("resnet18", "large", ["cat", "dog"])
    assert weights.preprocessing == PREPROCESSING
    assert with_config(config | {"model_args": {"act_layer": "gelu"}}).arch is None
    assert with_config({"about": "something else"}).preprocessing is None
    Path("config.json").write_text('{"architecture": ')
    assert "config.json cannot be read" in refusal("weights.pth.tar")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_runs_no_code(is_zip):
    content = {"model": STATE, "args": argparse.Namespace(hook=MakesAFolder())}
    torch.save(content, "bad.pt", _use_new_zipfile_serialization=is_zip)
    assert "could run code" in refusal("bad.pt")
    assert not Path("made").exists()
    torch.load("bad.pt", weights_only=False)
    assert Path("made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><html>Sign in</html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "is empty"),
        (b"\x1f\x8b\x08 gzip", "neither a torch file nor safetensors"),
    ],
)
def test_files_that_are_no_weights(content, message):
    Path("weights.pt").write_bytes(content)
    assert message in refusal("weights.pt")


def test_missing_and_damaged_files():
    assert "no file or folder" in refusal("timm/resnet18")
    torch.save({"epoch": 3}, "other.pt")
    assert "holds no state dict" in refusal("other.pt")
    torch.save(STATE, "zip")
    torch.save(STATE, "legacy", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(STATE, "safetensors")
    for name in ("zip", "legacy", "safetensors"):
        for length in (100, 100_000):
            Path("cut").write_bytes(Path(name).read_bytes()[:length])
            assert "truncated" in refusal("cut")
    content = bytearray(Path("zip").read_bytes())
    content[100_000] ^= 1
    Path("flipped").write_bytes(content)
    assert "damaged" in refusal("flipped")


@pytest.mark.parametrize("stem", ["small", "large"])
def test_the_weights_pick_the_stem(stem):
    weights = Weights("", create_meta_model("resnet18", 37, stem).state_dict())
    assert models.fit_weights(weights, "resnet18", ["small", "large"], 32) == (stem, 37)


def test_other_classes_keep_the_fresh_classifier():
    features = {key: value for key, value in STATE.items() if key.startswith("features.")}
    for state, rows in [(STATE, 10), (features, None)]:
        weights, model = Weights("", state), models.create_model("lenet", 3)
        assert models.fit_weights(weights, "lenet", ["small"], 32) == ("small", rows)
        with pytest.raises(ModelError, match=r"classifier\.weight"):
            models.apply_weights(model, "lenet", weights, keep_classifier=True)
        models.apply_weights(model, "lenet", weights, keep_classifier=False)
        assert_same(model.state_dict(), models.create_model("lenet", 3).state_dict() | features)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.ones(1)}, "extra is not in the model"),
        ({"features.0.bias": None}, r"features\.0\.bias is missing"),
        ({"classifier.bias": None}, r"classifier\.bias is missing"),
        ({"classifier.weight": None}, r"classifier\.bias is not in the model"),
        ({"classifier.weight": torch.ones(10, 80)}, r"\[10, 80\], not \[10, 84\]"),
    ],
)
def test_any_other_mismatch_is_an_error(change, message):
    state = {key: value for key, value in (STATE | change).items() if value is not None}
    with pytest.raises(ModelError, match=f"in a.pt do not fit lenet.*{message}"):
        models.fit_weights(Weights("a.pt", state), "lenet", ["small"], 32)


def test_a_mismatch_names_the_right_network():
    with pytest.raises(ModelError, match=r"and \d+ more\.\n.*use -a lenet\.$"):
        models.fit_weights(Weights("", STATE, arch="lenet"), "quicknet", ["small"], 32)


@pytest.mark.parametrize(
    ("name", "stem", "renamings"),
    [
        ("densenet121", "large", {"norm1": "norm.1", "conv1": "conv.1", "conv2": "conv.2"}),
        ("resnet18", "small", {"fc.": "linear.", "downsample": "shortcut"}),
        ("vgg11_bn", "small", {"classifier.6": "classifier"}),
    ],
)
def test_older_key_names_without_batch_counters(name, stem, renamings):
    state = {}
    for key, value in create_meta_model(name, 10, stem).state_dict().items():
        for ours, theirs in renamings.items():
            key = key.replace(ours, theirs)
        if "num_batches_tracked" not in key:
            state[key] = value
    assert models.fit_weights(Weights("", state), name, [stem], 32) == (stem, 10)


def test_inceptions_auxiliary_head_is_ignored():
    theirs = on_meta(lambda: torchvision.models.inception_v3(init_weights=False))
    weights = Weights("", theirs.state_dict())
    assert models.fit_weights(weights, "inception_v3", ["large"], 299) == ("large", 1000)


@pytest.fixture
def torch_cache(tmp_path, monkeypatch):
    def unreachable(*arguments):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints"


@pytest.mark.parametrize(
    ("name", "options"),
    [("googlenet", {"init_weights": False}), ("mnasnet0_5", {}), ("squeezenet1_1", {})],
)
@torch.no_grad()
def test_pretrained_weights_give_torchvisions_outputs(torch_cache, name, options):
    published = torchvision.models.get_model_weights(name).DEFAULT
    state = torchvision.models.get_model(name, **options).state_dict()
    torch.save(state, torch_cache / Path(published.url).name)
    weights, ours = models.pretrained_weights(name), models.create_model(name, 1000)
    models.apply_weights(ours, name, weights, keep_classifier=True)
    images, outputs = torch.randn(2, 3, 64, 64), []
    for model in (ours, torchvision.models.get_model(name, weights=published)):
        torch.manual_seed(0)
        logits = model.train()(images)
        outputs.append(getattr(logits, "logits", logits))
    assert torch.equal(*outputs)
    assert (weights.arch, weights.stem) == (name, "large")
    assert weights.preprocessing == {
        "image_size": 224,
        "resize": 256,
        "interpolation": "bilinear",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }


def test_pretrained_weights_that_cannot_be_had(torch_cache):
    with pytest.raises(ModelError, match=r"no route.*\n.*--weights hf:timm/resnet18"):
        models.pretrained_weights("resnet18")
    with pytest.raises(ModelError, match=r"no weights for dla34\.\n.*--weights hf:timm/dla34"):
        models.pretrained_weights("dla34")

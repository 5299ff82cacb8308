import sys

import pytest
import torch
from torch import nn

import models
from models.meta import on_meta
from models.registry import create_meta_model
from models.timm_models import IN_THE_ZOO


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.mark.parametrize("name", ["seresnet18", "seresnet50", "dla34", "dla60", "resnetv2_18"])
@torch.no_grad()
def test_families_that_torchvision_lacks_compute_what_timms_do(timm, name):
    torch.manual_seed(0)
    theirs = on_meta(lambda: timm.create_model(name, num_classes=7)).to_empty(device="cpu")
    for key, tensor in theirs.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1) if key.endswith("running_var") else (-0.3, 0.3)))
    ours = create_meta_model(IN_THE_ZOO[name], 7, "large").to_empty(device="cpu")
    models.apply_weights(ours, IN_THE_ZOO[name], models.Weights("", theirs.state_dict()), True)
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), rtol=1e-3, atol=1e-3)


def test_the_deep_preactivation_resnet_takes_timms_weights(timm):
    weights = models.Weights("", on_meta(lambda: timm.create_model("resnetv2_50")).state_dict())
    assert models.fit_weights(weights, "preact_resnet50", ["large"], 224) == ("large", 1000)


def test_a_timm_network_gets_our_classifier_and_the_image_size(timm):
    name = "timm:deit_tiny_distilled_patch16_224"
    model = models.create_model(name, 7, seed=1, image_size=32)
    assert models.architecture(name).classifiers == ("head", "head_dist")
    assert type(model.head) is nn.Linear
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 7)
    weights = models.Weights("", model.state_dict())
    assert models.fit_weights(weights, name, ["small"], 32) == ("small", 7)
    assert models.fit_weights(weights, name, ["small"], 64) == ("small", 7)


def test_relative_positions_keep_to_their_size(timm):
    name = "timm:beit_base_patch16_224"
    weights = models.Weights("", models.create_meta_model(name, 7, "large").state_dict())
    with pytest.raises(models.ModelError, match=r"relative_position.*\n.*--image-size"):
        models.fit_weights(weights, name, ["large"], 64)


@pytest.mark.parametrize("name", ["timm:resnet18x", "timm:resnet18.no_such_tag"])
def test_unknown_timm_names(timm, name):
    with pytest.raises(models.ModelError, match=f"no network {name}. Did you mean timm:resnet18"):
        models.architecture(name)


def test_a_timm_network_without_published_weights(timm):
    name = next(n for n in timm.list_models("resnet*") if not timm.is_model_pretrained(n))
    with pytest.raises(models.ModelError, match=f"no weights for {name}"):
        models.pretrained_weights(f"timm:{name}")


def test_a_missing_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(models.ModelError, match=r'\n.*pip install "\.\[timm\]"'):
        models.architecture("timm:resnet18")

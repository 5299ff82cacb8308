"""Layer decay, drop path, freezing, and position embeddings at another size."""

import copy

import pytest
import torch
from torch import nn

import models
from models.blocks import blocks_of
from ringdance.config.settings import Settings
from ringdance.optim.groups import treatments

VIT = (
    "transformers:vit(hidden_size=16,intermediate_size=8,num_attention_heads=2,num_hidden_layers=3)"
)


@pytest.mark.parametrize(
    ("name", "count", "is_transformer"),
    [
        ("resnet50", 16, False),
        ("efficientnet_b0", 16, False),
        ("convnext_tiny", 18, False),
        ("vit_b_32", 12, True),
        ("swin_t", 12, True),
        ("timm:vit_small_patch14_dinov2", 12, True),
        ("transformers:resnet()", 16, False),
        (VIT, 3, True),
        ("vgg11", 0, False),
    ],
)
def test_blocks_and_family_of_known_networks(name, count, is_transformer):
    model = models.create_meta_model(name, 2, "large")
    assert (len(blocks_of(model)), models.is_transformer(model)) == (count, is_transformer)


def test_layer_decay_gives_timms_factors():
    from timm.optim import param_groups_layer_decay

    name = "timm:test_vit"
    model = models.create_model(name, 3)
    found = treatments(model, Settings(arch=name, layer_decay=0.5))
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    expected = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    expected |= dict.fromkeys(model.norm.parameters(), 1.0)  # timm counts it to the last block.
    assert {name: found[name].lr_factor for name in found} == {
        name: expected[parameter] for name, parameter in model.named_parameters()
    }


class Residual(nn.Module):
    def __init__(self, shortcut=1):
        super().__init__()
        self.shortcut, self.first, self.second = shortcut, nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        return self.shortcut * inputs + self.second(self.first(inputs))


@torch.no_grad()
def test_drop_path_skips_residual_blocks_at_their_rates_and_keeps_the_mean():
    torch.manual_seed(0)
    model = nn.Sequential(Residual(shortcut=0), Residual(), Residual(), Residual())
    plain, inputs = copy.deepcopy(model), torch.ones(20_000, 3)
    assert models.add_drop_path(model, 0.4, inputs[:1]) == 3
    assert torch.equal(model.eval()(inputs), plain(inputs))
    for block, original, rate in zip(model.train(), plain, (0, 0.2, 0.3, 0.4), strict=True):
        outputs = block(inputs)
        assert (outputs == inputs).all(1).float().mean() == pytest.approx(rate, abs=0.01)
        torch.testing.assert_close(outputs.mean(0), original(inputs[0]), atol=0.02, rtol=0)


@pytest.mark.parametrize(("name", "count"), [("resnet18", 5), (VIT, 3), ("densenet121", 0)])
def test_drop_path_finds_the_blocks_with_an_identity_shortcut(name, count):
    model = models.create_model(name, 2, "large")
    assert models.add_drop_path(model, 0.1, torch.ones(1, 3, 32, 32)) == count


def test_a_frozen_backbone_and_its_copy_keep_their_statistics():
    model = models.create_model("quicknet", 3)
    models.freeze_all_but(model, ["classifier"])
    for network in (copy.deepcopy(model), model):
        before = copy.deepcopy(network.state_dict())
        network.eval().train()(torch.randn(4, 3, 32, 32)).sum().backward()
        torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
        reached = [name for name, value in network.named_parameters() if value.grad is not None]
        assert network.training and reached == ["classifier.weight"]


def test_the_last_blocks_come_with_all_that_follows_them():
    model = models.create_meta_model("resnet18", 2, "large")
    assert models.last_layers(model, 3) == ["layer3.1", "layer4", "fc"]
    assert models.last_layers(model, 99) == [""]
    names = models.last_layers(models.create_meta_model(VIT, 2, "large"), 1)
    assert names == ["network.vit.layers.2", "network.vit.layernorm", "network.classifier"]


@torch.no_grad()
@pytest.mark.parametrize("size", [96, (64, 192)])
def test_positions_are_resampled_as_timm_does(size):
    name = "timm:test_vit"
    original = models.create_model(name, 3)
    weights = models.Weights("vit.pt", dict(original.state_dict()))
    assert models.fit_weights(weights, name, ["large"], size) == ("large", 3)
    model = models.create_model(name, 3, image_size=size)
    models.apply_weights(model, name, weights, True, size)
    original.set_input_size(img_size=size)
    torch.testing.assert_close(model.pos_embed, original.pos_embed)


def test_torchvisions_vit_takes_its_weights_at_another_size():
    state = models.create_meta_model("vit_b_32", 5, "large").state_dict()
    weights = models.Weights("vit.pt", dict(state))
    assert models.fit_weights(weights, "vit_b_32", ["large"], 96) == ("large", 5)

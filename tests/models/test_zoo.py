import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import models
from models import torchvision_models
from models.counting import count
from models.meta import on_meta
from models.registry import create_meta_model
from models.whitening import PatchWhitening

# The cheapest network of each family, and of each kind of block.
FAMILIES = [
    "lenet",
    "quicknet",
    "airbench96",
    "resnet_bag_of_tricks",
    "alexnet",
    "vgg11_bn",
    "resnet18",
    "preact_resnet18",
    "wrn_28_2",
    "resnext29_32x4d",
    "densenet121",
    "seresnet18",
    "mobilenet_v2",
    "regnet_y_400mf",
    "dla34",
]
IN_TORCHVISION = [name for name in models.ZOO if name in torchvision_models.names()]


def parameters(name, classes, stem):
    return sum(p.numel() for p in create_meta_model(name, classes, stem).parameters())


@pytest.mark.parametrize("name", [*IN_TORCHVISION, "vit_b_32", "squeezenet1_1", "googlenet"])
def test_counts_are_those_that_torchvision_publishes(name):
    published = torchvision.models.get_model_weights(name).IMAGENET1K_V1.meta
    counts = count(name, 1000, 224)
    assert counts.parameters == published["num_params"]
    assert counts.multiply_adds / 1e9 == pytest.approx(published["_ops"], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("lenet", 62_006),
        ("vgg11_bn", 9_231_114),
        ("vgg16_bn", 14_728_266),
        ("vgg19_bn", 20_040_522),
        ("resnet18", 11_173_962),
        ("resnet34", 21_282_122),
        ("resnet50", 23_520_842),
        ("resnet101", 42_512_970),
        ("densenet121", 6_956_298),
        ("preact_resnet18", 11_171_146 + 2 * 512),  # Ours has the paper's last BatchNorm.
        ("resnext29_32x4d", 4_774_218 + 8 * 3 * 64),  # Ours has the paper's 3x3 stem, not 1x1.
    ],
)
def test_small_networks_have_kuanglius_parameter_counts(name, published):
    assert parameters(name, 10, "small") == published


@pytest.mark.parametrize(
    ("name", "millions"),
    [("wrn_28_10", 36.5), ("wrn_16_8", 11.0), ("wrn_40_4", 8.9), ("resnext29_8x64d", 34.4)],
)
def test_cifar_networks_have_their_papers_parameter_counts(name, millions):
    assert round(parameters(name, 10, "small") / 1e6, 1) == millions


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [32, 72])
def test_each_family_trains_and_the_large_one_is_torchvisions(name, size):
    torch.manual_seed(0)
    model = models.create_model(name, 1000, models.stem_for(size))
    images = torch.randn(2, 3, size, size)
    if size > 64 and name in IN_TORCHVISION:
        theirs = on_meta(partial(torchvision.models.get_model, name))
        theirs.load_state_dict(model.state_dict(), assign=True)
        with torch.no_grad():
            torch.manual_seed(1)  # In training mode, where a fresh network's signal does not fade.
            expected = theirs(images)
            torch.manual_seed(1)
            assert torch.equal(model(images), expected)
    classifier = model.get_submodule(models.ZOO[name].classifier)
    assert type(classifier) is nn.Linear
    outputs = []
    classifier.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    model.to(memory_format=torch.channels_last)
    logits = model(images.contiguous(memory_format=torch.channels_last))
    assert logits is outputs[0] and logits.shape == (2, 1000)
    F.cross_entropy(logits, torch.tensor([3, 5])).backward()
    assert all(p.grad.norm() > 0 for p in model.parameters() if p.requires_grad)
    if size == 32:
        assert_takes_other_sizes_and_precisions(model.eval())


@torch.no_grad()
def assert_takes_other_sizes_and_precisions(model):
    model.zero_grad()
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, 1000)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(1, 3, 28, 28)).dtype == torch.bfloat16
    assert model.double()(torch.randn(1, 3, 28, 28).double()).isfinite().all()


@pytest.mark.parametrize("name", ["mobilenet_v2", "regnet_x_400mf", "dla34"])
def test_small_stems_keep_four_times_the_resolution(name):
    def last_map(stem, size):
        model, sizes = create_meta_model(name, 2, stem), []
        last = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][-1]
        last.register_forward_hook(lambda layer, inputs, output: sizes.append(output.shape[-1]))
        model.to_empty(device="cpu").eval()(torch.empty(0, 3, size, size))
        return sizes[0]

    assert last_map("small", 32) == last_map("large", 128) == 4


@pytest.mark.parametrize(
    ("name", "size"), [("googlenet", 64), ("squeezenet1_1", 64), ("shufflenet_v2_x0_5", 32)]
)
def test_other_torchvision_networks_give_plain_logits(name, size):
    model = models.create_model(name, 7).to(memory_format=torch.channels_last)
    logits = model(torch.randn(2, 3, size, size))
    assert logits.shape == (2, 7)
    logits.sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_transformers_are_built_for_the_image_size():
    assert create_meta_model("vit_b_32", 7, "small", 64).encoder.pos_embedding.shape[1] == 2 * 2 + 1
    with pytest.raises(models.ModelError, match=r"100 pixels.*\n.*--image-size"):
        models.create_model("vit_b_32", 7, image_size=100)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(models.ModelError, match=r"Did you mean resnet50\?\n`ringdance models`"):
        models.architecture("ResNet-50")
    with pytest.raises(ValueError, match="no tiny stem"):
        models.create_model("lenet", 10, "tiny")


def zero_scales(model):
    norms = {k: m for k, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)}
    return [key for key, norm in norms.items() if not norm.weight.any()]


def test_zero_init_residual_is_torchvisions():
    ours = models.create_model("resnet18", 2, zero_init_residual=True)
    assert zero_scales(ours) == zero_scales(torchvision.models.resnet18(zero_init_residual=True))


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("resnext29_32x4d", 9),
        ("seresnet18", 8),
        ("mobilenet_v2", 10),
        ("regnet_x_400mf", 22),
        ("dla34", 12),
        ("wrn_28_2", 0),
    ],
)
def test_zeroed_scales_still_learn(name, blocks):
    model = models.create_model(name, 3, "large", zero_init_residual=True)
    assert len(zero_scales(model)) == blocks
    model(torch.randn(4, 3, 32, 32)).square().sum().backward()
    assert all(model.get_submodule(key).weight.grad.any() for key in zero_scales(model))


def test_a_gaussian_classifier_is_drawn_in_blocks_too():
    few, many = (models.create_model("lenet", n, classifier_std=0.01) for n in (1031, 3000))
    assert torch.equal(few.classifier.weight, many.classifier.weight[:1031])
    assert not many.classifier.bias.any()
    assert many.classifier.weight.std().item() == pytest.approx(0.01, rel=0.02)
    assert (many.classifier.weight.abs() < 0.01).float().mean() == pytest.approx(0.683, abs=0.01)


@pytest.mark.slow
def test_importing_models_imports_no_more_than_torch():
    unwanted = ["torchvision", "timm", "safetensors", "huggingface_hub", "ringdance", "utils"]
    script = f"import sys, models; print(sorted(set({unwanted}) & set(sys.modules)))"
    root = Path(models.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "[]\n"


def test_weights_depend_on_the_seed_alone_and_rows_not_on_the_class_count():
    before = torch.get_rng_state()
    few, many = (models.create_model("lenet", n, seed=1).state_dict() for n in (1100, 3000))
    assert torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(value, many[key][: len(value)]) for key, value in few.items())
    other = models.create_model("lenet", 1100, seed=2).state_dict()
    assert not any(torch.equal(value, other[key]) for key, value in few.items())
    assert len(many["classifier.weight"].unique(dim=0)) == 3000
    assert many["classifier.weight"].abs().max().item() == pytest.approx(84**-0.5, rel=1e-3)


def test_whitened_patches_are_uncorrelated():
    images = torch.randn(200, 3, 16, 16, dtype=torch.float64).cumsum(1).cumsum(3)
    layer = PatchWhitening(2, eps=0).double()
    layer.fit(images)
    outputs, negated = layer(images).movedim(1, 0).flatten(1).chunk(2)
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], torch.eye(12).double())
    torch.testing.assert_close(negated, -outputs)


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"module.{key}",
        lambda key: f"_orig_mod.module.{key}",
        lambda key: key.replace("features.", "features.module."),
    ],
)
def test_wrappers_names_are_ignored(rename):
    saved, model = models.create_model("lenet", 10, seed=1), models.create_model("lenet", 10)
    models.load_weights(model, {rename(key): value for key, value in saved.state_dict().items()})
    torch.testing.assert_close(model.state_dict(), saved.state_dict())


def test_real_mismatches_are_errors():
    model = models.create_model("lenet", 10)
    state = model.state_dict()
    with pytest.raises(ValueError, match="extra is not in the model"):
        models.load_weights(model, state | {"extra": torch.ones(1)})
    with pytest.raises(ValueError, match=r"classifier\.weight has shape \[5, 84\], not \[10, 84\]"):
        models.load_weights(model, models.create_model("lenet", 5).state_dict())
    del state["classifier.bias"]
    with pytest.raises(ValueError, match=r"classifier\.bias is missing"):
        models.load_weights(model, state)

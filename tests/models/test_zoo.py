import pytest
import torch
import torchvision

import models
from models.whitening import PatchWhitening


@pytest.mark.parametrize(
    ("name", "classes", "stem", "count"),
    [
        ("lenet", 10, "small", 62_006),
        ("resnet18", 10, "small", 11_173_962),
        ("resnet18", 1000, "large", 11_689_512),
    ],
)
def test_published_parameter_counts(name, classes, stem, count):
    assert sum(p.numel() for p in models.create_model(name, classes, stem).parameters()) == count


@pytest.mark.parametrize("name", models.ZOO)
@pytest.mark.parametrize("size", [32, 96])
def test_every_trainable_parameter_gets_a_gradient(name, size):
    model = models.create_model(name, 7, models.stem_for(size))
    logits = model(torch.randn(2, 3, size, size))
    logits.square().sum().backward()
    assert logits.shape == (2, model.get_submodule(models.ZOO[name].classifier).out_features)
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


def test_the_large_resnet_is_torchvisions():
    ours, theirs = models.create_model("resnet18", 1000, "large"), torchvision.models.resnet18()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 64, 64)
    assert torch.equal(ours(images), theirs(images))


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

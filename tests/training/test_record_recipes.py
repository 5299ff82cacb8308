"""The ingredients of cifar-94, cifar-96 and cifar-bag-of-tricks against independent formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
from models.ghost_norm import use_ghost_norms
from models.registry import create_meta_model
from parallel import SoloGroup
from ringdance.config.resolve import Ranks, resolve_new
from ringdance.config.settings import Invocation
from ringdance.data.transforms.mixing import Mixing
from ringdance.optim.optimizers import Optimizer
from ringdance.optim.schedule import learning_rate
from ringdance.runtime import precision
from tests.support.cifar_files import write_cifar
from tests.support.launch import horovodrun, on_ranks, torchrun
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_run,
    load,
    records,
    summary,
    train,
)
from tests.training.test_step import plain_inputs, plain_lenet

RECIPES = ("cifar-94", "cifar-96", "cifar-bag-of-tricks")


def recipe(name, **typed):
    return resolve_new({"recipe": name, **typed}, Ranks(2)).settings


@pytest.mark.parametrize(
    ("arch", "trained", "total"),
    [("resnet_bag_of_tricks", 6_570_880, 6_573_849), ("airbench94", 1_971_352, 1_972_792)],
)
def test_the_published_parameter_counts(arch, trained, total):
    parameters = list(create_meta_model(arch, 10, "small").parameters())
    assert sum(p.numel() for p in parameters if p.requires_grad) == trained
    assert sum(p.numel() for p in parameters) == total


@pytest.mark.parametrize(
    ("arch", "size", "eps", "count"),
    [("resnet_bag_of_tricks", 3, 0.01, 10_000), ("airbench94", 2, 5e-4, 5000)],
)
def test_whitening_is_the_scaled_eigenvectors_of_the_patches(arch, size, eps, count):
    images = torch.randn(30, 3, 9, 9).cumsum(2).cumsum(3) / 5 + 0.3
    model, asked = models.create_model(arch, 10), []
    models.initialise_from_data(model, lambda n: asked.append(n) or images, 32)
    windows = np.lib.stride_tricks.sliding_window_view(images.double(), (size, size), (2, 3))
    patches = windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 3 * size**2)
    _, singular, axes = np.linalg.svd(patches, full_matrices=False)
    expected = (axes / np.sqrt(singular**2 / len(patches) + eps)[:, None])[::-1]
    filters = model.features[0].weight.flatten(1).numpy()
    signs = np.sign((filters[: len(expected)] * expected).sum(1, keepdims=True))
    wanted = np.concatenate([signs * expected, -signs * expected])[: len(filters)]
    np.testing.assert_allclose(filters, wanted, atol=1e-4)
    assert asked == [count]


@pytest.mark.parametrize("groups", [[4, 4, 4], [4, 4, 3], [5]])
def test_ghost_norm_is_a_norm_of_its_own_for_each_group(groups):
    ghost = nn.Sequential(nn.BatchNorm2d(5)).double()
    use_ghost_norms(ghost, 4)
    separate = [nn.BatchNorm2d(5).double() for _ in groups]
    for norm in separate:
        norm.weight, norm.bias = map(nn.init.normal_, ghost.parameters())
    for _ in range(2):
        inputs = torch.randn(sum(groups), 5, 3, 2, dtype=torch.float64, requires_grad=True)
        parts = [norm(part) for norm, part in zip(separate, inputs.split(groups), strict=True)]
        given = [inputs, *ghost.parameters()]
        found, expected = (
            (y, *torch.autograd.grad(y.sin().sum(), given))
            for y in (ghost(inputs), torch.cat(parts))
        )
        assert_close(found, expected, 1e-10)
    for name in ("running_mean", "running_var"):
        mean = torch.stack([getattr(norm, name) for norm in separate]).mean(0)
        assert_close(getattr(ghost[0], name), mean, 1e-12)


def tiny_network():
    """One parameter of each kind, under airbench94's names."""
    model = models.create_model("airbench94", 3).double()
    model.features = nn.Sequential(
        model.features[0], nn.Conv2d(4, 6, 3, bias=False), nn.BatchNorm2d(6)
    )
    model.features[2].weight.requires_grad_(False)
    model.double()
    trained = (model.features[0].bias, model.features[1].weight, model.features[2].bias)
    return model, [*trained, model.classifier.weight]


@pytest.mark.parametrize("batch", [512, 256])
def test_the_bag_of_tricks_steps_by_its_published_rule(batch):
    """The rule is for a summed loss: rate 0.002 and decay 0.256, for shifts 64 times and 0.004."""
    settings = recipe("cifar-bag-of-tricks", global_batch_size=batch)
    model, (_, *parameters) = tiny_network()
    optimizer, random = Optimizer(model, settings), np.random.default_rng(0)
    weights = [p.detach().numpy().copy() for p in parameters]
    velocities = [np.zeros_like(weight) for weight in weights]
    rules = [(1, 0.256), (64, 0.004), (1, 0.256)]
    for epoch, rate in ((0, 0.00001), (2, 0.002), (5, 0.0011), (8, 0.0002), (9.9, 0.0002)):
        for parameter, w, v, (factor, decay) in zip(
            parameters, weights, velocities, rules, strict=True
        ):
            summed = random.normal(size=w.shape)
            parameter.grad = torch.from_numpy(summed / batch)
            move = -rate * factor * (summed + decay * batch / 512 * w)
            v[:] = 0.9 * v + move
            w += move + 0.9 * v
        optimizer.step(learning_rate(settings, epoch))
    assert_close([p.detach() for p in parameters], list(map(torch.from_numpy, weights)), 1e-12)


def test_cifar_94_steps_by_the_published_rule():
    """There the loss is summed, and the classifier is 256 times as large as its logits."""
    settings = recipe("cifar-94", global_batch_size=1536)
    model, parameters = tiny_network()
    optimizer, random = Optimizer(model, settings), np.random.default_rng(0)
    scales, rates = (1, 1, 1, 256), (0.0573, 0.2255, 0.0573, 0.5415)
    weights = [p.detach().numpy() * scale for p, scale in zip(parameters, scales, strict=True)]
    assert weights[3].std() > 0 and settings.classifier_std == pytest.approx(1 / 256, rel=0.01)
    buffers = [np.zeros_like(weight) for weight in weights]
    for share in (1, 2 / 3, 1 / 3):
        for parameter, w, buffer, scale, rate in zip(
            parameters, weights, buffers, scales, rates, strict=True
        ):
            summed = random.normal(size=w.shape)
            parameter.grad = torch.from_numpy(summed * scale / 1536)
            if w.ndim == 4:
                buffer[:] = 0.655 * buffer + summed
                x = (summed + 0.655 * buffer).reshape(len(w), -1)
                left, singular, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
                for _ in range(3):
                    singular = 3.4445 * singular - 4.7750 * singular**3 + 2.0315 * singular**5
                w *= len(w) ** 0.5 / np.linalg.norm(w)
                w -= share * rate * (left * singular @ right).reshape(w.shape)
            else:
                summed += 1.0418e-6 * 1536 / rate * w
                buffer[:] = 0.825 * buffer + summed
                w -= share * rate * (summed + 0.825 * buffer)
        optimizer.step(learning_rate(settings, settings.epochs * (1 - share)))
    for parameter, weight, scale in zip(parameters, weights, scales, strict=True):
        np.testing.assert_allclose(parameter.detach() * scale, weight, atol=2e-3)


def test_cifar_96_has_airbenchs_rates():
    settings, kilostep = recipe("cifar-96"), 1024 * (1 + 1 / (1 - 0.85))
    assert settings.peak_lr / 1024 == pytest.approx(9 / kilostep, rel=1e-3)
    assert settings.peak_lr * settings.weight_decay == pytest.approx(
        0.012 * 1024 / kilostep, rel=1e-3
    )
    shares = [learning_rate(settings, epoch) / settings.peak_lr for epoch in (0, 3.7, 37)]
    assert shares == pytest.approx([0.2, 1, 0])


@pytest.mark.parametrize("lookahead", [False, True])
def test_the_average_begins_at_the_untrained_model(lenet, lookahead):
    flags = "--precision fp64 --warmup-epochs 0 --ema-decay 0.8 --ema-every 5"
    lenet(flags, "--lookahead" * lookahead, "--out run --stop-after-steps 0")
    average = load("run")["model"]
    for step in (5, 10):
        lenet("--resume run --stop-after-steps", step - 1)
        assert_close(load("run")["model"], average, 1e-12)
        lenet("--resume run --out plain --overwrite --ema-every 7 --stop-after-steps", step)
        live = load("plain")["live_model"]
        own = 0.8 * (step / 20) ** 3 if lookahead else 0.8
        average = {name: own * average[name] + (1 - own) * live[name] for name in live}
        lenet("--resume run --stop-after-steps", step)
        assert_close(load("run")["model"], average, 1e-12)
        assert_close(load("run")["live_model"], average if lookahead else live, 1e-12)


@pytest.mark.parametrize(("tta", "head"), [("flip", ""), ("flip-shift", "--enable-model-parallel")])
def test_the_views_at_test_time(lenet, call, tta, head):
    outcome = lenet("--precision fp64 --out run --tta", tta, head)
    checkpoint = load("run")
    images, labels = plain_inputs(101, 2, checkpoint)
    forward = plain_lenet(checkpoint["model"])

    def mirrored(view):
        return (forward(view) + forward(view[..., list(range(31, -1, -1))])) / 2

    up, down = [1, *range(31)], [*range(1, 32), 30]
    shifted = mirrored(images[:, :, up][..., up]) + mirrored(images[:, :, down][..., down])
    with_views = mirrored(images) if tta == "flip" else mirrored(images) / 2 + shifted / 4
    call("-r run -e --out again").succeeded()
    for key, logits in (("val", forward(images)), ("val_tta", with_views)):
        found = summary("run")[key]
        assert found["correct1"] == (logits.argmax(1) == labels).sum()
        assert found["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-10)
        assert found == summary("again")[key] == records("run")[-1][key]
    assert "val_tta" not in records("run", "epoch")[0] and "with TTA" in outcome.out


def test_cutout_erases_a_whole_square_that_depends_on_the_image_alone():
    inputs, some = torch.ones(400, 3, 8, 8), torch.ones(2, 3, 8, 8)
    Mixing(cutout=3).erase_(inputs, 1, 2, np.arange(400))
    Mixing(cutout=3).erase_(some, 1, 2, np.array([7, 300]))
    whole_squares = F.avg_pool2d(inputs, 3, stride=1) == 0
    assert (inputs == 0).sum((2, 3)).eq(9).all() and whole_squares.sum((2, 3)).eq(1).all()
    assert whole_squares.any(0).all() and torch.equal(some, inputs[[7, 300]])


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-a lenet --ghost-batch-size 4", "has none"),
        ("--ghost-batch-size 4 --sync-bn", "does not combine"),
        ("--cutout 32", "whole images"),
        ("--lookahead", "--ema-decay"),
        ("--compile --sync-bn", "does not combine"),
        ("--optimizer sutskever --enable-model-parallel", "does not combine"),
    ],
)
def test_ingredients_that_cannot_work_are_refused(call, cifar, flags, phrase):
    call(cifar, flags).refused(phrase)


@pytest.mark.parametrize(
    ("features", "arch", "kernels", "expected"),
    [
        ("", "airbench94", "off", "fp32"),
        ("avx512_bf16", "airbench94", "auto", "fp32"),
        ("avx512_bf16", "airbench94", "off", "bf16"),
        ("avx512_bf16", "quicknet", "auto", "bf16"),
        ("avx512_bf16", "resnet50", "auto", "bf16"),
        ("avx512_bf16 amx_bf16", "airbench94", "auto", "bf16"),
    ],
)
def test_the_automatic_precision_on_cpus(monkeypatch, features, arch, kernels, expected):
    monkeypatch.setattr(precision, "_cpu_has", features.__contains__)
    settings, call = recipe("cifar-94", arch=arch, stem="small"), Invocation(cpu_kernels=kernels)
    assert precision.fastest_precision(settings, call, torch.device("cpu")) == expected


def resume_recipes(group, data, *names):
    """Two steps an epoch. The stop is within the first, and the whitening bias rests later."""
    for name in names:
        flags = [data, "--recipe", name, "--precision fp32 --global-batch-size 8 --epochs 2"]
        flags += ["--image-size 16 --whitening-bias-epochs 1"]
        train(group, flags, "--out", name)
        train(group, flags, "--out", f"{name}-resumed", "--stop-after-steps 1")
        train(group, "--resume", f"{name}-resumed")
        if group.rank == 0:
            assert_bit_equal(name, f"{name}-resumed")
            assert summary(name)["val_tta"] == summary(f"{name}-resumed")["val_tta"]


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_resumes_bit_equal(tmp_path, name):
    resume_recipes(SoloGroup(), write_cifar(tmp_path, 16, 2), name)


@pytest.mark.slow
@pytest.mark.long
def test_each_recipe_resumes_bit_equal_on_two_ranks(tmp_path):
    on_ranks(horovodrun(2), resume_recipes, write_cifar(tmp_path, 16, 4), *RECIPES).succeeded()


def test_the_whitening_bias_learns_and_then_rests(call, tmp_path):
    flags = "--recipe cifar-94 --global-batch-size 4 --whitening-bias-epochs 0.5 --image-size 16"
    data, biases = write_cifar(tmp_path, 16, 4), []
    for steps in (0, 2, 3):
        call(data, flags, "--out run --auto-resume --stop-after-steps", steps).succeeded()
        biases.append(load("run")["model"]["features.0.bias"])
    assert not torch.equal(*biases[:2]) and torch.equal(*biases[1:])


GHOSTS = "--recipe cifar-bag-of-tricks -a quicknet --precision fp64 --ghost-batch-size 4 --epochs 1"


def train_with_ghosts(group, data):
    for strategy in ("allreduce", "zero"):
        train(group, data, GHOSTS, "--global-batch-size 24 --strategy", strategy, "--out", strategy)
    # DDP waits for a gradient of the resting bias.
    resting = "--recipe cifar-94 --global-batch-size 12 --whitening-bias-epochs 0 --image-size 16"
    train(group, data, resting, "--engine ddp --stop-after-steps 3 --out ddp")


@pytest.mark.slow
@pytest.mark.long
def test_ghost_norms_make_the_run_the_same_on_any_ranks(call, tmp_path):
    data = write_cifar(tmp_path, 72, 4)
    call(data, GHOSTS, "--global-batch-size 24 --out one").succeeded()
    on_ranks(torchrun(2), train_with_ghosts, data).succeeded()
    for strategy in ("allreduce", "zero"):
        assert_same_run("one", strategy)
    assert summary("ddp")["steps"] == 3

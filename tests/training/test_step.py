"""Steps and scores against plain PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
from ringdance.config.settings import Settings
from ringdance.optim.muon import orthogonalise
from ringdance.optim.optimizers import Optimizer
from ringdance.optim.schedule import learning_rate
from ringdance.runtime.precision import LossScale
from tests.objectives.reference import expected_scores
from tests.support.cifar_files import pictures, write_cifar
from tests.support.runs import assert_close, load, summary


def plain_lenet(state):
    def forward(x):
        for layer in ("features.0", "features.3"):
            x = F.max_pool2d(
                F.conv2d(x, state[f"{layer}.weight"], state[f"{layer}.bias"]).relu(), 2
            )
        x = x.flatten(1)
        for layer in ("features.8", "features.10"):
            x = F.linear(x, state[f"{layer}.weight"], state[f"{layer}.bias"]).relu()
        return F.linear(x, state["classifier.weight"], state["classifier.bias"])

    return forward


def plain_inputs(count, seed, checkpoint):
    images, labels = map(torch.from_numpy, pictures(count, 10, seed))
    mean, std = (
        torch.tensor(checkpoint["preprocessing"][key], dtype=torch.float64).view(3, 1, 1)
        for key in ("mean", "std")
    )
    return (images.double() / 255 - mean) / std, labels


def without_decay_on_biases(weights):
    return [{"params": [w], "weight_decay": 0.1 if w.ndim > 1 else 0} for w in weights]


@pytest.mark.parametrize(
    ("flags", "make_optimizer"),
    [
        ("", lambda w: torch.optim.SGD(w, 0.03, momentum=0.9, weight_decay=0.1)),
        (
            "--nesterov --momentum 0.8 -b 7 --no-decay-norms-and-biases",
            lambda w: torch.optim.SGD(without_decay_on_biases(w), 0.03, 0.8, nesterov=True),
        ),
        ("--optimizer adam", lambda w: torch.optim.Adam(w, 0.03, weight_decay=0.1)),
        (
            "--optimizer adamw --adam-beta2 0.9 --adam-eps 1e-6",
            lambda w: torch.optim.AdamW(w, 0.03, (0.9, 0.9), 1e-6, weight_decay=0.1),
        ),
    ],
)
@pytest.mark.parametrize("clip", [0, 0.05])
def test_steps_equal_plain_pytorch(call, tmp_path, flags, make_optimizer, clip):
    """The batch is the whole set, without augmentation, so the order cannot matter."""
    call(
        write_cifar(tmp_path, 40, 5),
        "-a lenet --precision fp64 --global-batch-size 40 --crop-padding 0 --flip none --out run",
        "--lr 0.03 --wd 0.1 --warmup-epochs 0 --schedule step --label-smoothing 0.1 --seed 4",
        [flags, "--clip-grad-norm", clip, "--stop-after-steps 0"],
    ).succeeded()
    state = load("run")["model"]
    assert_close(state, models.create_model("lenet", 10, seed=4).double().state_dict(), 0)
    weights = [weight.requires_grad_() for weight in state.values()]
    optimizer = make_optimizer(weights)
    images, labels = plain_inputs(40, 1, load("run"))
    for step in (1, 2, 3):
        optimizer.zero_grad()
        F.cross_entropy(plain_lenet(state)(images), labels, label_smoothing=0.1).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(weights, clip) > clip
        optimizer.step()
        call("--resume run --stop-after-steps", step).succeeded()
        assert_close(load("run")["model"], state, 1e-10)


@pytest.mark.parametrize("val_batch_size", [7, 64, 101])
def test_the_checkpoint_alone_reproduces_the_scores(lenet, val_batch_size):
    lenet("--precision fp64 --label-smoothing 0.2 --out run --val-batch-size", val_batch_size)
    checkpoint = load("run")
    images, labels = plain_inputs(101, 2, checkpoint)
    logits = plain_lenet(checkpoint["model"])(images)
    places = (logits > logits.gather(1, labels[:, None])).sum(1)
    correct1, correct5 = int((places < 1).sum()), int((places < 5).sum())
    expected = {
        "count": 101,
        "correct1": correct1,
        "top1": correct1 / 1.01,
        "top5": correct5 / 1.01,
    }
    expected["loss"] = F.cross_entropy(logits, labels).item()
    expected |= expected_scores(logits.detach(), labels)
    assert summary("run")["val"] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_takes_nearly_the_same_step(lenet, precision):
    lenet("--out first --stop-after-steps 0")
    steps = []
    for name in ("fp32", precision):
        lenet("--warmup-epochs 0 --stop-after-steps 1 --precision", name, "--out", name)
        pairs = zip(load(name)["model"].values(), load("first")["model"].values(), strict=True)
        steps.append(torch.cat([(after - before).flatten() for after, before in pairs]))
    assert steps[1].dtype == torch.float32
    assert 0 < (steps[1] - steps[0]).norm() / steps[0].norm() < 0.15


def test_the_loss_scale_halves_and_grows():
    scale = LossScale(4.0)
    values = []
    for overflowed in [True] * 3 + [False] * 2000:
        scale.update(overflowed)
        values.append(scale.value)
    assert values[:3] + values[-2:] == [2, 1, 1, 1, 2]


def polynomial_of_singular_values(matrix):
    left, values, right = np.linalg.svd(matrix.numpy(), full_matrices=False)
    values = values / (np.linalg.norm(values) + 1e-7)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return torch.from_numpy(left * values @ right)


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_orthogonalising_acts_on_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    assert_close(orthogonalise(matrix), polynomial_of_singular_values(matrix), 1e-10)


def test_muon_trains_filters_and_leaves_the_rest_to_sgd():
    model = nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.BatchNorm2d(4)).double()
    model.to(memory_format=torch.channels_last)
    chosen = {"momentum": 0, "weight_decay": 0.5, "shift_lr_factor": 10, "muon_sgd_lr_factor": 0.3}
    optimizer = Optimizer(model, Settings(optimizer="muon", **chosen))
    filters, scale, shift = (parameter.detach().clone() for parameter in model.parameters())
    velocity = 0
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        filter_grad, scale_grad, shift_grad = (p.grad.clone() for p in model.parameters())
        optimizer.step(0.2)
        velocity = 0.6 * velocity + filter_grad
        update = polynomial_of_singular_values((filter_grad + 0.6 * velocity).reshape(4, 12))
        filters = filters * 2 / filters.norm() - 0.2 * update.reshape(4, 3, 2, 2)
        scale = scale - 0.06 * (scale_grad + 0.5 * scale)
        shift = shift - 0.6 * (shift_grad + 0.05 * shift)
        assert_close(list(model.parameters()), [filters, scale, shift], 1e-10)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"warmup_epochs": 2}, {0: 0.01, 1: 0.505, 2: 1, 6: 0.5, 10: 0}),
        ({"final_lr_factor": 0.2}, {0: 1, 2.5: 0.6 + 0.4 * math.sqrt(0.5), 10: 0.2}),
        ({"warmup_epochs": 20, "warmup_start_factor": 0}, {0: 0, 5: 0.25, 9.9: 0.495}),
        ({"warmup_epochs": 10, "warmup_start_factor": 0}, {9: 0.9, 10: 1}),
        ({"schedule": "step", "lr_milestones": "3,6"}, {2.99: 1, 3: 0.1, 6: 0.01, 9.9: 0.01}),
        ({"schedule": "step", "lr_gamma": 0.5}, {4.9: 1, 5: 0.5, 7.5: 0.25}),
        ({"schedule": "linear", "warmup_epochs": 2}, {2: 1, 4: 0.75, 9.92: 0.01}),
        ({"schedule": "linear", "lr_knots": "0:0.2,2:1,8:0.1"}, {0: 0.2, 1: 0.6, 5: 0.55, 9: 0.1}),
    ],
)
def test_schedules(settings, shares):
    run = Settings(epochs=10, peak_lr=2, **settings)
    assert {at: learning_rate(run, at) / 2 for at in shares} == pytest.approx(shares)

"""A user's optimizer in one process: what reaches it, what it may keep, and what is refused."""

from functools import partial
from pathlib import Path

import pytest
import timm.optim
import torch
from torch.optim import SGD, Adam, AdamW

import ringdance
from ringdance import OptimizerSpec, UserError
from ringdance.config.resolve import Ranks, resolve_new
from ringdance.config.settings import Settings
from ringdance.registry import OPTIMIZERS, STRATEGIES
from ringdance.training import head_state
from ringdance.training.preflight.optimizer_check import check_optimizer
from ringdance.training.preflight.optimizer_trial import OptimizerTrial
from tests.optim import parts
from tests.support.cifar_files import write_cifar
from tests.support.runs import assert_bit_equal, assert_close, assert_same_weights, load

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = write_cifar(tmp_path_factory.mktemp("tiny"), 20, 4)
    flags = {"arch": "lenet", "batch_size": 5, "epochs": 1, "warmup_epochs": 0, "out": "run"}

    def train(**others):
        given = {name: value for name, value in (flags | others).items() if value is not None}
        return ringdance.train(data, **given)

    return train


def groups_in_first_step(train, kind, wrap=lambda kind: kind, **flags):
    """The parameter groups as the optimizer's step finds them."""
    seen = []

    class Watched(kind):
        def step(self):
            seen.append([dict(group) for group in self.param_groups])
            super().step()

    train(optimizer=wrap(Watched), stop_after_steps=1, **flags)
    return seen[-1]


def test_a_class_keeps_its_own_values_and_takes_none_of_the_recipes(train, capsys):
    (group,) = groups_in_first_step(train, AdamW)
    assert (group["lr"], group["weight_decay"], group["betas"]) == (1e-3, 0.01, (0.9, 0.999))
    out, err = capsys.readouterr()
    assert "its learning rate of 0.001" in out and "weight_decay 0.01" in out and not err


def test_the_values_of_a_partial_become_the_runs_settings(train, capsys):
    values = {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.3}
    (group,) = groups_in_first_step(train, SGD, lambda kind: partial(kind, **values))
    assert values.items() <= group.items()
    stored = load("run")["settings"]
    assert (stored["peak_lr"], stored["momentum"], stored["weight_decay"]) == (0.02, 0.5, 0.3)
    assert not capsys.readouterr().err


def test_flags_replace_a_partials_values_with_a_warning(train, capsys):
    flags = {"lr": 0.5, "adam_beta2": 0.7, "wd": 0.2, "decay_norms_and_biases": False}
    weights, biases = groups_in_first_step(
        train, Adam, lambda kind: partial(kind, lr=0.02), quiet=True, **flags
    )
    assert (weights["lr"], weights["betas"], weights["weight_decay"]) == (0.5, (0.9, 0.7), 0.2)
    assert biases["weight_decay"] == 0 and all(p.ndim == 1 for p in biases["params"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "--lr 0.5 replaces the 0.02" in warning


def test_a_functions_own_groups_keep_their_proportions(train):
    def split(kind, groups):
        first, *others = groups[0]["params"]
        slow = {"params": [first], "lr": 0.001, "weight_decay": 0}
        return kind([slow, {"params": others}], lr=0.004, weight_decay=0.1)

    groups = groups_in_first_step(train, SGD, lambda kind: partial(split, kind), lr=0.4, wd=0.5)
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.1, 0), (0.4, 0.5)]


def test_a_spec_gives_defaults_and_its_function_may_take_the_settings(train):
    def spec(kind):
        defaults = {"reference_lr": 0.3, "reference_batch_size": 10, "momentum": 0.25}
        return OptimizerSpec(lambda groups, settings: kind(groups, 1, settings.momentum), defaults)

    (group,) = groups_in_first_step(train, SGD, spec)
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (0.15, 0.25, 0)


def test_one_that_takes_a_built_in_name_does_not_get_the_recipes_learning_rate():
    with OPTIMIZERS.holding("sgd", parts.RowWise), pytest.raises(UserError, match="with --lr"):
        resolve_new({}, Ranks(1))


@pytest.mark.parametrize("optimizer", [parts.RowWise, torch.optim.NAdam, "lamb"])
def test_it_resumes_bit_for_bit(train, optimizer):
    train(optimizer=optimizer, lr=0.01, out="unbroken")
    train(optimizer=optimizer, lr=0.01, stop_after_steps=2)
    ringdance.train(resume="run", optimizer=optimizer)
    assert_bit_equal("run", "unbroken")


def test_a_resume_needs_the_same_optimizer_again_and_validation_needs_none(train):
    train(optimizer=lambda groups: Adam(groups), stop_after_steps=1)
    with pytest.raises(UserError, match="Give it again: as optimizer= in Python"):
        ringdance.train(resume="run")
    with pytest.raises(UserError, match="the state of another optimizer"):
        ringdance.train(
            resume="run", optimizer=lambda groups: timm.optim.Lars(groups, momentum=0.9)
        )
    assert ringdance.evaluate("run").summary["val"]["count"] == 4


ELSEWHERE = torch.nn.Linear(2, 2)
REFUSED = {
    "functools.partial(Adam, lr=0.001)": (Adam(ELSEWHERE.parameters()), {}),
    "is of the type int": (3, {}),
    "not step the very parameters": (lambda groups: Adam(ELSEWHERE.parameters()), {}),
    "returned a value of the type list": (lambda groups: groups, {}),
    "joins groups": (
        lambda groups: Adam([p for group in groups for p in group["params"]]),
        {"decay_norms_and_biases": False},
    ),
    "Invalid learning rate": (partial(Adam, lr=-1), {}),
    "such as a closure": (torch.optim.LBFGS, {}),
    "A trial step of the optimizer <SparseAdam> failed": (torch.optim.SparseAdam, {}),
    "the type deque in its state (recent)": (parts.KeepsQueue, {}),
    "did not go on exactly": (parts.CountsAside, {}),
    "changes the learning rate": (parts.OwnSchedule, {}),
    "has no learning rate of its own": (parts.RowWise, {}),
    "--momentum has no effect": (Adam, {"momentum": 0.5}),
    "needs whole layers": (timm.optim.Lamb, {"strategy": "zero"}),
    "--strategy zero does not": (OptimizerSpec(Adam, elementwise=False), {"strategy": "zero"}),
    "all layers at once": (parts.Lion, {"step_in_backward": True}),
    "plain SGD, Adam or AdamW": (partial(Adam, amsgrad=True), {"enable_model_parallel": True}),
    "says elementwise=True": (OptimizerSpec(timm.optim.Lamb, elementwise=True), {}),
    "cannot have a default for epochs": (OptimizerSpec(Adam, {"epochs": 3}), {}),
    "momentum in the OptimizerSpec of <SGD> cannot": (OptimizerSpec(SGD, {"momentum": 2}), {}),
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_one_that_does_not_fit_is_refused_before_anything_is_written(train, phrase):
    optimizer, flags = REFUSED[phrase]
    with pytest.raises(UserError) as raised:
        train(optimizer=optimizer, **flags)
    assert phrase in str(raised.value) and "\n" in str(raised.value)
    assert not Path("run").exists()


def test_random_numbers_are_refused_only_on_several_ranks():
    with OPTIMIZERS.holding("noisy", parts.Noisy):
        check_optimizer(Settings(optimizer="noisy"), 1, CPU)
        with pytest.raises(UserError, match="draws random numbers"):
            check_optimizer(Settings(optimizer="noisy"), 2, CPU)


ELEMENTWISE = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]
LAYERWISE = [torch.optim.Adafactor, timm.optim.AdamP, timm.optim.Lamb, timm.optim.NvNovoGrad]


@pytest.mark.parametrize("kind", [*(getattr(torch.optim, n) for n in ELEMENTWISE), *LAYERWISE])
def test_the_trial_tells_which_of_torchs_and_timms_can_be_sliced(kind):
    with OPTIMIZERS.holding("tried", kind):
        trial = OptimizerTrial(Settings(optimizer="tried"), CPU)
        assert trial.follows_learning_rate() and trial.resumes_exactly()
        assert trial.is_elementwise() == (kind not in LAYERWISE)


@pytest.mark.parametrize(
    ("strategy", "flags", "phrase"),
    [
        (parts.SignCompression, {"precision": "fp16"}, "the residuals have no scale"),
        (parts.SignCompression, {"fp16_allreduce": True}, "in its own way"),
        (parts.SignCompression, {"step_in_backward": True}, "only plain allreduce"),
        (parts.SignCompression, {"engine": "ddp"}, "--engine ddp does not combine"),
        (parts.SignCompression, {"powersgd_rank": 2}, "no effect without --strategy powersgd"),
        (parts.Lion, {}, "no subclass of ringdance.Strategy"),
    ],
)
def test_a_users_strategy_refuses_what_it_would_ignore(train, strategy, flags, phrase):
    with STRATEGIES.holding("mine", strategy), pytest.raises(UserError, match=phrase):
        train(strategy="mine", **flags)
    assert not Path("run").exists()


def test_state_of_other_shapes_stays_in_the_file_beside_a_large_classifier(train, monkeypatch):
    train(optimizer=parts.RowWise, lr=0.01, out="unbroken")
    monkeypatch.setattr(head_state, "LARGEST_INLINE_BYTES", 0)
    train(optimizer=parts.RowWise, lr=0.01, stop_after_steps=2)
    assert load("run")["head_files"]
    monkeypatch.setattr(head_state, "LARGEST_INLINE_BYTES", 2**30)
    ringdance.train(resume="run", optimizer=parts.RowWise)
    assert_bit_equal("run", "unbroken")


class WithTemperature(torch.nn.Module):
    """Has a parameter with no dimension, whose state has the shape of a step count."""

    def __init__(self, num_classes):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))
        self.layers = parts.network(num_classes)

    def forward(self, inputs):
        return self.layers(inputs) * self.temperature


def test_zero_resumes_a_users_network_with_a_single_number_among_its_parameters(train):
    mine = {"model": WithTemperature, "optimizer": parts.Lion}
    train(**mine, arch=None, precision="fp64", out="unbroken")
    train(**mine, arch=None, precision="fp64", strategy="zero", stop_after_steps=2)
    ringdance.train(resume="run", **mine)
    assert_close(load("run")["optimizer"], load("unbroken")["optimizer"], 1e-12)
    assert_same_weights("run", "unbroken", 1e-12)


def test_a_dry_run_counts_the_state_that_the_optimizer_really_keeps(train, capsys):
    train(optimizer=partial(Adam, amsgrad=True), arch="resnet18", dry_run=True)
    assert "weights 43, gradients 43, optimizer and average 128," in capsys.readouterr().out

"""The built-in optimizers' descriptions, and LAMB and LARS against their papers' formulas."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch

from ringdance.config.resolve import Ranks, resolve_new
from ringdance.optim.optimizers import Optimizer, optimizer_copies
from ringdance.registry import OPTIMIZERS, find_optimizer
from ringdance.training.preflight.optimizer_trial import OptimizerTrial
from tests.optim.parts import network
from tests.support.runs import assert_close

BUILT_IN = [name for name in OPTIMIZERS.names() if find_optimizer(name).built_in]


def settings_of(optimizer, **typed):
    return resolve_new({"optimizer": optimizer, **typed}, Ranks(1)).settings


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_description_is_what_a_trial_finds(name):
    spec, settings = find_optimizer(name), settings_of(name)
    trial = OptimizerTrial(settings, torch.device("cpu"))
    assert trial.follows_learning_rate() and trial.resumes_exactly() and trial.is_deterministic()
    assert trial.steps_by_bucket() == spec.steps_by_bucket
    assert trial.steps_sharded_head() == spec.steps_sharded_head
    if not spec.uses_muon:  # Zero has a way of its own for the filters.
        assert trial.is_elementwise() == spec.elementwise
    assert len(Optimizer(network(3), settings).state_form.per_weight) == optimizer_copies(settings)


def lamb_step(weight, gradient, state, step, decay, is_rescaled):
    state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * gradient
    state["square"] = 0.999 * state.get("square", 0) + 0.001 * gradient**2
    spread = (state["square"] / (1 - 0.999**step)).sqrt() + 1e-6
    update = state["mean"] / (1 - 0.9**step) / spread + decay * weight
    return update * weight.norm() / update.norm() if is_rescaled else update


def lars_step(weight, gradient, state, step, decay, is_rescaled):
    update = gradient + decay * weight
    if is_rescaled:
        update = update * 0.001 * weight.norm() / (gradient.norm() + decay * weight.norm())
    state["velocity"] = 0.9 * state.get("velocity", 0) + update
    return state["velocity"]


@pytest.mark.parametrize("decay", [0.0, 0.3])
@pytest.mark.parametrize(("name", "formula"), [("lamb", lamb_step), ("lars", lars_step)])
def test_layers_are_rescaled_and_decayed_but_biases_and_norms_are_not(name, formula, decay):
    torch.manual_seed(0)
    model = network(3).double()
    optimizer = Optimizer(model, settings_of(name, weight_decay=decay))
    expected = copy.deepcopy(model.state_dict())
    states = {key: {} for key in expected}
    for step in (1, 2, 3):
        for key, parameter in model.named_parameters():
            parameter.grad = 10**step * torch.randn_like(parameter)  # Clipping would show.
            is_layer = parameter.ndim > 1
            arguments = (parameter.grad, states[key], step, decay * is_layer, is_layer)
            expected[key] -= 0.1 * formula(expected[key], *arguments)
        optimizer.step(0.1)
    assert_close(model.state_dict(), expected, 1e-9)


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--optimizer adamm", ["no optimizer adamm", "Did you mean adam", "lamb, lars"]),
        ("--strategy zerro", ["no strategy zerro", "Did you mean zero", "--plugin"]),
        ("--optimizer lamb --strategy zero", ["does not combine", "needs whole layers"]),
        ("--optimizer lars --strategy zero", ["does not combine", "needs whole layers"]),
        ("--optimizer lamb --step-in-backward", ["does not combine", "all layers at once"]),
        ("--optimizer lamb --enable-model-parallel", ["does not combine", "SGD, Adam or AdamW"]),
        ("--optimizer lars --enable-model-parallel", ["does not combine", "SGD, Adam or AdamW"]),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(call, cifar, flags, phrases):
    call(cifar, "-a lenet --out run", flags).refused(*phrases)
    assert not Path("run").exists()


def test_without_timm_the_error_names_the_extra(call, cifar, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "timm" else find_spec(name)
    )
    call(cifar, "-a lenet --optimizer lamb --out run").refused("lamb needs timm", "[timm]")
    assert not Path("run").exists()

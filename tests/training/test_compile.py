"""--compile under each strategy, against the plain model and an unbroken run."""

import copy
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import models
from parallel import GradientReducer
from ringdance.config.resolve import Ranks, combine_typed, resolve_new
from ringdance.training.converting import compiling
from ringdance.training.converting.compile_check import compiled_difference
from tests.support.cifar_files import write_cifar
from tests.support.launch import MAIN, PYTHON, launch, on_ranks, torchrun
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    load,
    observing,
    train,
)

FLAGS = "-a lenet --precision fp64 --global-batch-size 8 --epochs 2 --lr 0.05 --ema-decay 0.5"
WAYS = {
    "allreduce": "",
    "early": "--step-in-backward",
    "gossip": "--strategy gossip",
    "powersgd": "--strategy powersgd",
    "zero": "--strategy zero",
    "sharded": "--enable-model-parallel",
    "ddp": "--engine ddp",
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """A run leaves its graphs behind, and the compiler set to suppress its errors."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(suppress_errors=False):
        yield


def train_each_way(group, data):
    compiling.BACKEND = "aot_eager"
    for name, flags in WAYS.items():
        train(group, data, FLAGS, flags, "--out", f"{name}-plain")
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        train(group, data, FLAGS, flags, "--compile --out", name)
        counts = torch._dynamo.utils.counters["aot_autograd"]
        assert counts["ok"] == counts["total"] > 1, name  # The probe, and the network.
    train(group, data, FLAGS, "--compile --out resumed --stop-after-steps 3")
    train(group, "--resume resumed")


def test_a_compiled_run_resumes_and_equals_the_plain_one(lenet, monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")  # All but the minutes of C++.
    lenet("--precision fp64 --out plain")
    lenet("--precision fp64 --compile --out compiled --stop-after-steps 3")
    assert ", compiled" in lenet("--resume compiled").out
    assert_same_weights("plain", "compiled")


def check_buckets_leave_during_backward(group):
    """On two ranks. tests/training/test_conversions.py launches it."""
    events, start = [], GradientReducer._start

    def watch_first_layer(run):
        if run.step == 1:
            events.clear()
            weight = next(run.model.parameters())
            weight.register_hook(lambda _: events.append("first layer"))

    def note_convolutions(graph, inputs):
        """A compiled graph delivers its gradients late, so its own operations are watched."""

        def run(*arguments):
            if "convolution_backward" in graph.code:
                events.append("compiled backward")
            return graph(*arguments)

        return make_boxed_func(run)

    def note_bucket(reducer, tensor, name):
        events.append(name)
        return start(reducer, tensor, name)

    flags = "--dataset synthetic -a lenet --precision fp64 -b 4 --bucket-mb 0.05"
    with pytest.MonkeyPatch.context() as patch, observing(on_step=watch_first_layer):
        patch.setattr(compiling, "BACKEND", aot_autograd(fw_compiler=note_convolutions))
        patch.setattr(GradientReducer, "_start", note_bucket)
        for way, last_work in (("no-compile", "first layer"), ("compile", "compiled backward")):
            train(group, flags, f"--{way} --stop-after-steps 2 --out {way}")
            assert events.index("bucket.0") < events.index(last_work), events
    group.barrier()
    assert_same_weights("compile", "no-compile")


def test_one_rank_keeps_the_whole_graph(lenet, monkeypatch):
    graphs = []
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, _: graphs.append(graph.code) or graph)
    lenet("--compile --bucket-mb 0.01 --stop-after-steps 1 --out run")
    _probe, network = graphs
    assert "conv2d" in network and "linear" in network


@pytest.mark.parametrize("fault", ["outputs", "gradients", "fails"])
def test_a_wrongly_compiled_model_gives_way_to_the_plain_one(lenet, monkeypatch, fault):
    def faulty(graph, _):
        def run(*arguments):
            (outputs,) = graph(*arguments)
            if not outputs.requires_grad:  # The probe for a compiler.
                return (outputs,)
            if fault == "outputs":
                return (outputs + 1,)
            if fault == "gradients":
                outputs.register_hook(lambda grad: grad / 2)
            else:
                outputs.register_hook(lambda grad: grad.view(-1, 7))
            return (outputs,)

        return run

    monkeypatch.setattr(compiling, "BACKEND", faulty)
    warnings = lenet("--precision fp64 --compile --stop-after-steps 3 --out compiled").err
    assert warnings.count("goes on uncompiled") == 1 and fault in warnings
    lenet("--precision fp64 --stop-after-steps 3 --out plain")
    assert_bit_equal("compiled", "plain")


def test_the_check_of_a_compiled_pass_bears_dropout_and_changes_nothing():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Dropout(), nn.Linear(32, 5)]
    model, images = nn.Sequential(*layers), torch.randn(16, 3, 4, 4)
    nn.init.zeros_(model[-1].weight)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled_difference(model, model, model, images) is None
        assert_close(model.state_dict(), state, 0)
        assert torch.equal(torch.get_rng_state(), random_state)
        assert all(parameter.grad is None for parameter in model.parameters())
        assert not (model(images) - model[-1].bias.bfloat16()).any()


def test_lost_gradients_are_found_where_the_noise_outweighs_them():
    layers = [nn.Flatten(), nn.Linear(48, 64), nn.Dropout(0.7), nn.Linear(64, 5)]
    model, images = nn.Sequential(*layers), torch.randn(64, 3, 4, 4)

    def without_gradients(inputs):
        outputs = model(inputs)
        return outputs.detach() + 0 * outputs

    assert compiled_difference(model, model, model, images) is None
    assert "gradients have the norm 0" in compiled_difference(
        model, model, without_gradients, images
    )


def test_a_zero_initialised_branch_hides_no_fault_of_the_compiler():
    block = models.create_model("resnet18", 10, zero_init_residual=True).layer1[0]

    def without_the_inner_relu(inputs):
        return (inputs + block.bn2(block.conv2(block.bn1(block.conv1(inputs))))).relu()

    images = torch.randn(4, 64, 4, 4)
    assert torch.equal(block(images), without_the_inner_relu(images))
    assert "outputs differ" in compiled_difference(block, block, without_the_inner_relu, images)


@pytest.mark.slow
@pytest.mark.long
def test_every_strategy_compiles_and_resumes(tmp_path):
    outcome = on_ranks(torchrun(2), train_each_way, write_cifar(tmp_path, 16, 4)).succeeded()
    assert outcome.out.count(", compiled") == len(WAYS) + 2
    for name in WAYS:
        assert_same_weights(name, f"{name}-plain")
        assert load(name)["model"].keys() == load(f"{name}-plain")["model"].keys()
    assert_bit_equal("allreduce", "resumed")


@pytest.mark.long
def test_the_real_compiler_takes_ghost_norms_and_resumes_bit_equal(call, cifar):
    flags = [
        cifar,
        "--recipe cifar-bag-of-tricks -a quicknet --image-size 16 -b 64 --precision fp32",
    ]
    torch._dynamo.utils.counters.clear()
    for out, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        call(flags, "--compile --auto-resume --out", out, "--stop-after-steps", steps).succeeded()
    call(flags, "--cpu-kernels off --out plain --stop-after-steps 3").succeeded()
    counts = torch._dynamo.utils.counters["aot_autograd"]
    assert counts["ok"] == counts["total"] > 1 and not torch._dynamo.utils.counters["graph_break"]
    assert_bit_equal("whole", "resumed")
    assert_close(load("whole")["live_model"], load("plain")["live_model"], 0.02)


@pytest.mark.slow
@pytest.mark.long
def test_without_a_compiler_it_is_refused_at_the_start(cifar, tmp_path):
    bare = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    launch(PYTHON, MAIN, cifar, "-a lenet --compile --out run", env=bare).refused("--no-compile")
    assert not Path("run").exists()


def test_no_compile_also_overrules_a_recipe():
    def on_gpu(**flags):
        typed = combine_typed({"recipe": "cifar-94", **flags})
        return resolve_new(typed, Ranks(1)).settings.compile_on_gpu

    assert on_gpu() and not on_gpu(compile=False)

"""--compile under each strategy, against the plain model and an unbroken run."""

from pathlib import Path

import pytest
import torch

from ringdance.training import compiling
from ringdance.training.resolve import Ranks, combine_typed, resolve_new
from tests.support.cifar_files import write_cifar
from tests.support.launch import MAIN, PYTHON, launch, on_ranks, torchrun
from tests.support.runs import assert_bit_equal, assert_close, assert_same_weights, load, train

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
    monkeypatch.setattr("torch._dynamo.config.suppress_errors", False)
    lenet("--precision fp64 --out plain")
    lenet("--precision fp64 --compile --out compiled --stop-after-steps 3")
    assert ", compiled" in lenet("--resume compiled").out
    assert_same_weights("plain", "compiled")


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
def test_the_real_compiler_takes_ghost_norms_and_resumes_bit_equal(call, cifar, monkeypatch):
    monkeypatch.setattr("torch._dynamo.config.suppress_errors", False)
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

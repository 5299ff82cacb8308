"""The step that GPUs take, which reads nothing on the host, run on the CPU beside the plain one."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringdance.training import gate
from ringdance.training.strategy import Strategy
from tests.support.runs import assert_close, assert_same_weights, load, summary, watching_steps

SMALL = "-a quicknet --image-size 16 --global-batch-size 10 --lr 0.05 --warmup-epochs 0"


@pytest.fixture
def gated(monkeypatch):
    return lambda: monkeypatch.setattr(gate, "DEVICES", {"cpu"})


def poisoning(*steps):
    def poison(strategy, batch):
        if strategy.steps_taken in steps:
            batch.passes[0].inputs[0] = math.nan

    return watching_steps(poison)


@pytest.mark.parametrize(
    "flags",
    [
        "--nesterov",
        "--momentum 0",
        "--optimizer adamw --lr 0.001",
        "--optimizer muon",
        "--optimizer sutskever",
    ],
)
def test_it_steps_clips_and_skips_as_the_host_does(call, cifar, gated, flags):
    flags = [cifar, SMALL, flags, "--precision fp64 --clip-grad-norm 0.5 --stop-after-steps 6"]
    with poisoning(0, 3):
        call(flags, "--out host").succeeded()
        gated()
        assert "Step 4 is skipped" in call(flags, "--out gated").succeeded().err
    assert_same_weights("host", "gated", 1e-12)
    assert_close(load("host")["optimizer"], load("gated")["optimizer"], 1e-12)
    assert summary("gated")["skipped_steps"] == 2


def test_a_late_overflow_halves_the_loss_scale_once(lenet, gated):
    flags = "--precision fp16 --stop-after-steps 5"
    with poisoning(1):
        lenet(flags, "--out host")
    gated()
    with poisoning(1, 2):
        lenet(flags, "--out gated")
    assert load("gated")["loss_scale"]["value"] == load("host")["loss_scale"]["value"] == 2**15
    assert summary("gated")["skipped_steps"] == 2


def test_skips_in_a_row_still_end_the_run(call, cifar, gated):
    gated()
    with poisoning(*range(100)):
        call(cifar, "-a lenet -b 10").refused("30 steps in a row", code=1)


class Reads(TorchDispatchMode):
    """Counts the operations for which a GPU's host would have to wait."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        waiting = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        self.count += operation.overloadpacket.__name__ in waiting
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("recipe", ["cifar-94", "cifar-96", "cifar-bag-of-tricks"])
def test_a_step_of_each_recipe_reads_no_value(call, cifar, gated, monkeypatch, recipe):
    step, reads = Strategy.step, Reads()

    def counted(*arguments):
        with reads:
            return step(*arguments)

    monkeypatch.setattr(Strategy, "step", counted)
    flags = "-a quicknet --image-size 16 -b 64 --cpu-kernels off --stop-after-steps 2"
    call(cifar, "--recipe", recipe, flags).succeeded()
    assert reads.count == 2
    gated()
    call(cifar, "--recipe", recipe, flags).succeeded()
    assert reads.count == 2


def test_a_snapshot_restores_any_layout_and_type():
    tensors = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.tensor(3)]
    before, snapshot = [tensor.clone() for tensor in tensors], gate.Snapshot(tensors)
    torch._foreach_add_(tensors, 1)
    snapshot.restore_if(torch.tensor(False))
    assert_close(tensors, [tensor + 1 for tensor in before], 0)
    snapshot.restore_if(torch.tensor(True))
    assert_close(tensors, before, 0)

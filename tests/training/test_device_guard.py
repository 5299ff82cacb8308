"""The step that GPUs take, which reads nothing on the host, run on the CPU beside the plain one."""

import math
import signal
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringdance.data import uploads
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.checkpoints import Checkpointer
from ringdance.training.guards import device_guard
from ringdance.training.step import TrainStep
from tests.support.launch import horovodrun, mpirun, on_ranks, torchrun
from tests.support.pictures import TINY
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    before_each_step,
    load,
    records,
    summary,
    train,
)

SMALL = "-a quicknet --image-size 16 --global-batch-size 10 --lr 0.05 --warmup-epochs 0"


@pytest.fixture
def gated(monkeypatch):
    return lambda: monkeypatch.setattr(device_guard, "DEVICES", {"cpu"})


def poisoning(*steps):
    def poison(strategy, batch):
        if strategy.steps_taken in steps:
            batch.passes[0].inputs[0] = math.nan

    return before_each_step(poison)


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
        err = call(flags, "--out gated").succeeded().err
    assert "Step 4 is skipped" in err and "falls back" not in err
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


@pytest.mark.parametrize("optimizer", ["sgd", "adamw --lr 0.001", "muon"])
def test_the_self_check_passes_and_leaves_no_trace(call, cifar, gated, monkeypatch, optimizer):
    gated()
    flags = [cifar, SMALL, "--clip-grad-norm 0.5 --stop-after-steps 3 --optimizer", optimizer]
    assert "falls back" not in call(flags, "--out checked").succeeded().err
    monkeypatch.setattr(device_guard, "CHECKED_STEPS", 0)
    call(flags, "--out unchecked").succeeded()
    assert_bit_equal("checked", "unchecked")


def refuse(*_):
    raise RuntimeError("no kernel image is available")


FAULTS = {
    "parameter 0 was wrong after a gradient of NaN": (
        "_step_unless",
        lambda skipped, part: part.step(),
    ),
    "parameter 0 was wrong after a finite gradient": ("_step_unless", lambda skipped, part: None),
    "the buffers were wrong": ("Snapshot.restore_if", lambda snapshot, condition: None),
    "it misjudged a gradient of NaN": ("LateRead.result", lambda read: torch.tensor(False)),
    "no kernel image": ("_step_unless", refuse),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_gate_gives_way_to_the_plain_step(call, cifar, gated, monkeypatch, cause):
    flags = [cifar, SMALL, "--stop-after-steps 3"]
    call(flags, "--out host").succeeded()
    gated()
    name, faulty = FAULTS[cause]
    if name.startswith("LateRead"):  # The report reads through the same class.
        monkeypatch.setattr(device_guard, "LateRead", type("Read", (device_guard.LateRead,), {}))
    monkeypatch.setattr(f"ringdance.training.guards.device_guard.{name}", faulty)
    err = call(flags, "--out faulty").succeeded().err
    assert err.count("falls back") == 1 and cause in err
    assert_bit_equal("faulty", "host")


def on_two_ranks(group, photos):
    flags = [photos, TINY, "--epochs 2 --log-every 1 --clip-grad-norm 0.01"]
    train(group, flags, "--out host")
    uploads.DEVICES = device_guard.DEVICES = {"cpu"}
    train(group, flags, "--out gated")

    # The vote is read a step late, and so is the one for a timed save.
    def signal_one_rank(strategy, _):
        if (group.rank, strategy.steps_taken) == (1, 2):
            signal.raise_signal(signal.SIGUSR1)

    saves = mock.patch.object(Checkpointer, "save", autospec=True, side_effect=Checkpointer.save)
    with before_each_step(signal_one_rank), saves as save:
        assert train(group, flags, "--checkpoint-minutes 1e-9 --out resumed") == 75
    saved_steps = [call.args[1].step for call in save.call_args_list]
    assert (saved_steps[:2], saved_steps[-1]) == ([0, 2], 4)
    HEARTBEAT.stop_cause = None
    train(group, "--resume resumed")

    if group.rank == 1:
        device_guard._step_unless = refuse
    train(group, flags, "--out faulty")


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(mpirun(2), id="mpi"),
        pytest.param(torchrun(2), id="torchrun", marks=pytest.mark.long),
        pytest.param(horovodrun(2, "--gloo"), id="gloo", marks=pytest.mark.long),
    ],
)
def test_ranks_stop_together_and_fall_back_together(photos, launcher):
    err = on_ranks(launcher, on_two_ranks, photos).succeeded().err
    assert err.count("falls back") == 1 and "self-check on rank 1" in err
    assert_bit_equal("faulty", "host")
    assert_bit_equal("resumed", "gated")
    for gated, host in zip(records("gated"), records("host"), strict=True):
        assert gated["step"] == host["step"]
        assert gated["train"] == pytest.approx(host["train"])


class Reads(TorchDispatchMode):
    """Counts the operations for which a GPU's host would have to wait."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        waiting = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        self.count += operation.overloadpacket.__name__ in waiting
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("recipe", ["cifar-94", "cifar-96", "cifar-bag-of-tricks"])
def test_a_step_of_each_recipe_reads_no_value(call, cifar, gated, monkeypatch, recipe):
    monkeypatch.setattr(device_guard, "CHECKED_STEPS", 0)
    step, reads = TrainStep.step, Reads()

    def counted(*arguments):
        with reads:
            return step(*arguments)

    monkeypatch.setattr(TrainStep, "step", counted)
    flags = "-a quicknet --image-size 16 -b 64 --cpu-kernels off --stop-after-steps 2"
    call(cifar, "--recipe", recipe, flags).succeeded()
    assert reads.count == 2
    gated()
    call(cifar, "--recipe", recipe, flags).succeeded()
    assert reads.count == 2


def test_a_snapshot_restores_any_layout_and_type():
    tensors = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.tensor(3)]
    before, snapshot = [tensor.clone() for tensor in tensors], device_guard.Snapshot(tensors)
    torch._foreach_add_(tensors, 1)
    snapshot.restore_if(torch.tensor(False))
    assert_close(tensors, [tensor + 1 for tensor in before], 0)
    snapshot.restore_if(torch.tensor(True))
    assert_close(tensors, before, 0)

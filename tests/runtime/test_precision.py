"""The number format that a run really computes in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from parallel import SoloGroup
from ringdance.config.settings import Invocation, Settings
from ringdance.training.preflight.checks import check_settings
from ringdance.training.step import TrainStep
from tests.support.launch import ROOT
from tests.support.runs import observing
from utils import UserError


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_data_parallels_threads_compute_in_the_runs_type(precision, dtype):
    settings, call = Settings(precision=precision), Invocation(data_parallel=True)
    strategy = TrainStep(nn.Linear(4, 2), settings, SoloGroup(), call=call)

    def as_a_replica():
        # nn.DataParallel turns autocast on in each thread, and leaves the type at its default.
        with torch.autocast("cpu"):
            return strategy.strategy.forward(torch.ones(3, 4)).dtype

    with strategy.autocast(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(as_a_replica).result() == dtype


def test_a_gpu_that_only_emulates_bf16_does_not_train_in_it(monkeypatch):
    def as_a_t4(including_emulation=True):
        return including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", as_a_t4)
    settings, gpu = Settings(precision="bf16"), torch.device("cuda")
    with pytest.raises(UserError, match=r"no bfloat16.*\n.*fp16"):
        check_settings(settings, Invocation(), SoloGroup(), gpu)
    check_settings(settings, Invocation(evaluate=True), SoloGroup(), gpu)


def test_fp32_allows_tf32_in_convolutions_alone_as_the_manual_says(lenet):
    seen = []

    def note_switches(_):
        seen.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))

    with observing(on_step=note_switches):
        lenet("--precision fp32 --stop-after-steps 1 --out run")
    assert seen == [(True, False)]
    manual = " ".join((ROOT / "docs/precision.md").read_text().split())
    assert "convolutions use TF32 on GPUs from Ampere on, and matrix products do not" in manual
    # The code for GPUs does not run here, so it is searched for a switch.
    packages = ("training", "runtime", "strategies", "optim")
    for source in (file for name in packages for file in ROOT.glob(f"ringdance/{name}/*.py")):
        for switch in ("allow_tf32", "fp32_precision", "set_float32_matmul_precision"):
            assert switch not in source.read_text(), source

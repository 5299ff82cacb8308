"""The CUDA paths against the CPU's. They run in a process of their own, which sees the GPU."""

import contextlib
import os
import shutil
import sys
from unittest import mock

import pytest
import torch

from parallel import SoloGroup
from ringdance.training.strategy import Strategy
from tests.parallel import test_sharded_linear as heads
from tests.support.launch import PYTHON, launch
from tests.support.pictures import TINY
from tests.support.runs import assert_same_weights, load, summary, train


@contextlib.contextmanager
def steps_that_may_not_wait():
    step = Strategy.step

    def strict(strategy, *arguments):
        torch.cuda.set_sync_debug_mode("error" if strategy.steps_taken else "default")
        try:
            return step(strategy, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(Strategy, "step", strict):
        yield


def check_on_gpu(photos):
    def run(*flags):
        train(SoloGroup(), *flags)

    exact = "--precision fp64 --epochs 2 --recipe imagenet-v2 --image-size 64 --ema-every 2"
    run(photos, TINY, exact, "--device cpu --out cpu")
    run(photos, TINY, exact, "--device cuda -j 3 --out gpu --stop-after-steps 8")
    run("--resume gpu --device cuda")
    assert_same_weights("cpu", "gpu")

    run(photos, TINY, exact, "--device cuda --enable-model-parallel --out sharded")
    assert_same_weights("cpu", "sharded")
    heads.all_layouts_follow_the_dense_layer(SoloGroup(), "cuda")
    heads.sampling_is_a_dense_step_on_the_chosen_rows(SoloGroup(), 1, 1, "cuda")
    heads.half_precision_is_close(SoloGroup(), "cuda")

    exact = "--dataset demo -a lenet --precision fp64 --stop-after-steps 5"
    run(exact, "--device cpu --out demo-cpu")
    run(exact, "--device cuda --out demo-gpu")
    assert_same_weights("demo-cpu", "demo-gpu")
    for flags in (
        "--strategy gossip --optimizer accumadam",
        "--strategy zero --optimizer muon",
        "--strategy powersgd --powersgd-start-epoch 0",
    ):
        run(exact, flags, "--device cpu --out demo-cpu --overwrite")
        run(exact, flags, "--device cuda --out demo-gpu --overwrite --checkpoint-minutes 1e-9")
        assert_same_weights("demo-cpu", "demo-gpu")

    with steps_that_may_not_wait():
        run(
            "--dataset demo --recipe cifar-94 --no-compile -b 100 --stop-after-steps 5 --out queued"
        )

    for precision in ("fp32", "bf16", "fp16"):
        quick = "--dataset demo --recipe cifar-quick --global-batch-size 100 --device cuda"
        run(quick, "--precision", precision, "--out", precision)
        assert summary(precision)["val"]["top1"] > 95
    assert all(tensor.is_cpu for tensor in load("fp16")["model"].values())

    for recipe in ("cifar-94", "cifar-96", "cifar-bag-of-tricks"):
        flags = "--dataset demo --global-batch-size 128 --epochs 8 --device cuda"
        run(flags, "--recipe", recipe, "--out", recipe)
        assert summary(recipe)["val_tta"]["top1"] > 90

    run(photos, "--recipe imagenet-fast -a resnet18 -b 12 --lr 0.01 --epochs 12 --out grown")
    assert summary("grown")["best_top1"] > 90


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")
def test_a_gpu_trains_as_the_cpu_does(photos):
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ["RINGDANCE_TEST_GPUS"]}
    launch(PYTHON, "-m", __name__, photos, env=gpus, timeout=900).succeeded()


if __name__ == "__main__":
    check_on_gpu(sys.argv[1])

"""A conversion of a network keeps its function, or is refused."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import models
from models.ghost_norm import GhostBatchNorm2d, use_ghost_norms
from parallel import SoloGroup, SyncBatchNorm, sync_bn
from ringdance.config.settings import Settings
from ringdance.kernels import norm as norm_kernel
from ringdance.kernels import winograd
from ringdance.training.converting.conversions import convert_norms, kernel_difference
from ringdance.training.converting.same_function import conversion_difference
from tests.commands.test_predict import assert_scores_as_logged
from tests.parallel.test_sync_bn import (
    Doubling,
    WithAnIdleRank,
    check_the_gpu_path_when_one_rank_falls_back,
)
from tests.support.launch import horovodrun, on_ranks
from tests.support.pictures import write_splits
from tests.support.runs import assert_close, assert_same_weights, load, summary, train
from tests.training.test_compile import check_buckets_leave_during_backward
from utils import UserError

TIMM = "-a timm:test_efficientnet --image-size 32 --global-batch-size 12 --lr 0.05 -j 0"
SHORT = "--global-batch-size 8 --precision fp32 --stop-after-steps 1 --out run"


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def as_network(monkeypatch):
    """Adds a network called `mine` to the zoo, with these layers before the pooling."""

    def add(*layers):
        ending = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)]
        model = nn.Sequential(nn.Conv2d(3, 8, 3), *layers, *ending)
        entry = models.Architecture(lambda _: copy.deepcopy(model), str(len(model) - 1))
        monkeypatch.setitem(models.ZOO, "mine", entry)

    return add


@pytest.mark.parametrize(
    "name",
    [
        "test_efficientnet",
        "mobilenetv3_small_050",
        "regnetx_002",
        "regnety_002",
        "resnetv2_18",
        "resnet10t",
        "ghostnet_050",
        "densenet",
    ],
)
def test_each_timm_family_keeps_its_function(timm, name):
    if name == "densenet":
        plain = timm.models.DenseNet(growth_rate=8, block_config=(2, 2), num_classes=5)
    else:
        plain = timm.create_model(name, num_classes=5, drop_rate=0)
    plain.double()
    for parameter in plain.parameters():
        if parameter.ndim == 1:
            nn.init.uniform_(parameter, -1, 1)
    images = torch.randn(6, 3, 32, 32, dtype=torch.float64)
    synced, ghost = copy.deepcopy(plain), copy.deepcopy(plain)
    convert_norms(synced, Settings(sync_bn=True), WithAnIdleRank())
    convert_norms(ghost, Settings(ghost_batch_size=3), SoloGroup())
    for model, kind in ((synced, SyncBatchNorm), (ghost, GhostBatchNorm2d)):
        assert all(isinstance(m, kind) for m in model.modules() if isinstance(m, _BatchNorm))
        assert list(model.state_dict()) == list(plain.state_dict())
    with torch.no_grad():
        assert_close(synced(images), plain(images), 1e-7)
        assert_close(synced.eval()(images), plain.eval()(images), 1e-7)
        assert_close(ghost(images), torch.cat([plain.train()(p) for p in images.split(3)]), 1e-7)


@pytest.mark.parametrize(
    ("flag", "remedy"),
    [("--sync-bn", "--no-sync-bn"), ("--ghost-batch-size 4", "--ghost-batch-size 0")],
)
def test_norms_that_cannot_be_converted_are_refused(call, cifar, timm, as_network, flag, remedy):
    for norm in (Doubling(8), timm.layers.EvoNorm2dB0(8)):
        as_network(nn.BatchNorm2d(8), norm)
        call(cifar, "-a mine", SHORT, flag).refused(f"a {type(norm).__name__}", remedy)
        assert not Path("run").exists()
    as_network(nn.BatchNorm2d(8), timm.layers.norm_act.FrozenBatchNormAct2d(8))
    call(cifar, "-a mine", SHORT, flag).succeeded()


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(8), nn.BatchNorm2d(8, affine=False), nn.BatchNorm2d(8, momentum=None)]
)
def test_ghost_norms_pass_over_no_norm(norm):
    model = nn.Sequential(nn.BatchNorm2d(8), norm)
    with pytest.raises(models.ModelError, match=r"replace 1, a BatchNorm.*\n.*size 0"):
        use_ghost_norms(model, 4)
    assert type(model[0]) is nn.BatchNorm2d


def test_ghost_norms_are_refused_where_a_norms_rows_are_not_images():
    tiles = [nn.Unflatten(2, (2, 4)), nn.Flatten(0, 2), nn.Unflatten(1, (1, 4))]
    model = nn.Sequential(*tiles, nn.BatchNorm2d(1))
    with pytest.raises(UserError, match="would change what"):
        convert_norms(model, Settings(ghost_batch_size=4, image_size=8), SoloGroup())


def test_sync_bn_is_refused_if_it_would_lose_an_activation(call, cifar, timm, monkeypatch):
    monkeypatch.setattr(sync_bn, "_layers_after", lambda norm, name: ())
    call(cifar, TIMM, "--sync-bn --out run").refused("would change", "output of bn1 differs")


def test_sync_bn_is_checked_on_its_path_for_several_ranks(call, cifar, as_network, monkeypatch):
    as_network(nn.BatchNorm2d(8))
    monkeypatch.setattr(SyncBatchNorm, "_track", lambda *_: None)
    call(cifar, "-a mine --sync-bn", SHORT).refused("1.running_mean differs")


def test_zeros_do_not_hide_a_fault_and_the_check_changes_nothing():
    class Rectified(nn.BatchNorm2d):
        def forward(self, inputs):
            return super().forward(inputs).relu()

    def convert(twin):
        twin.layer4[1].bn2.__class__ = Rectified

    model = models.create_model("resnet18", 10, "large", zero_init_residual=True)
    nn.init.zeros_(model.fc.weight)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for training in (True, False):
        assert "layer4.1.bn2" in conversion_difference(model, convert, 32, training)
    assert_close(model.state_dict(), state, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(layer.training for layer in model.modules())
    assert type(model.layer4[1].bn2) is nn.BatchNorm2d


def test_the_check_leaves_a_networks_own_cache_alone(timm):
    model = models.create_model("timm:levit_conv_128s", 5, image_size=64).eval()
    untouched, images = copy.deepcopy(model), torch.randn(2, 3, 64, 64)
    assert kernel_difference(model, 64, 100, training=False) is None
    assert torch.equal(model(images), untouched(images))


def test_faulty_kernels_are_refused_or_left_out(call, tool, cifar, photos, monkeypatch):
    flags = [cifar, "-a quicknet --global-batch-size 20 --precision fp32 --stop-after-steps 2"]
    normalise, convolve = norm_kernel.normalise, winograd.convolve
    # This kernel runs in training alone.
    monkeypatch.setattr(norm_kernel, "normalise", lambda *a: normalise(*a[:3], nn.Identity()))
    call(flags, "--cpu-kernels on --out on").refused("would change", "--cpu-kernels off")
    assert call(flags, "--out auto").succeeded().err.count("slower layers are used") == 1
    assert not call(flags, "--cpu-kernels off --out off").succeeded().err
    assert_same_weights("auto", "off", 0)

    predict = partial(tool, "predict auto", photos / "val")
    assert "slower layers" not in predict().succeeded().err
    monkeypatch.setattr(winograd, "convolve", lambda *a: -convolve(*a))
    assert "slower layers are used" in predict().succeeded().err


def test_shards_are_refused_if_the_network_goes_around_them(call, cifar, monkeypatch):
    class Bypassing(nn.Module):
        def __init__(self, small_stem):
            super().__init__()
            self.fc = nn.Linear(3, 1)

        def forward(self, images):
            return nn.functional.linear(images.mean((2, 3)), self.fc.weight)

    monkeypatch.setitem(models.ZOO, "mine", models.Architecture(Bypassing, "fc"))
    call(cifar, "-a mine --enable-model-parallel", SHORT).refused("cannot be sharded")


def as_from_the_first_release(run):
    for file in Path(run).glob("*.pt"):
        checkpoint = load(run, file.name)
        del checkpoint["converted_norms"]
        torch.save(checkpoint, file)


def test_a_run_that_lost_its_activations_says_so(call, tool, cifar, photos, timm):
    for arch, run in (("timm:test_efficientnet", "run"), ("quicknet", "sound")):
        call(cifar, "-a", arch, "--sync-bn", SHORT, "--out", run).succeeded()
        assert not call("--stop-after-steps 2 --resume", run).succeeded().err
        as_from_the_first_release(run)
    assert not call("--resume sound --stop-after-steps 3").succeeded().err
    for flags in ("", "--no-sync-bn"):
        call("--resume run", flags).refused("left out 9 activations", "Start a new run")
    assert "left out 9 activations" in call("--resume run -e").succeeded().err
    assert "left out 9 activations" in call(cifar, "--weights run/last.pt -e").succeeded().err
    assert "left out 9 activations" in tool("predict run", photos / "val").succeeded().err


def test_a_run_whose_ghost_norms_passed_over_a_layer_goes_on_so(call, cifar, timm, as_network):
    as_network(nn.BatchNorm2d(8), timm.layers.BatchNormAct2d(8))
    call(cifar, "-a mine --ghost-batch-size 4", SHORT).succeeded()
    assert not call("--resume run --stop-after-steps 2").succeeded().err
    assert load("run")["converted_norms"] == 2
    as_from_the_first_release("run")
    for steps in (3, 4):
        assert "passed over 2." in call("--resume run --stop-after-steps", steps).succeeded().err
        assert load("run")["converted_norms"] == 1


EXACT = f"small {TIMM} --precision fp64 --stop-after-steps 2"
NORMS = {"sync": "--sync-bn", "ghost": "--ghost-batch-size 3"}


def check_two_ranks(group):
    check_the_gpu_path_when_one_rank_falls_back(group)
    check_buckets_leave_during_backward(group)
    train(group, "small", TIMM, "--sync-bn --precision fp32 --epochs 8 --warmup-epochs 0 --out run")
    for name, flag in NORMS.items():
        train(group, EXACT, flag, "--out", name)


@pytest.mark.long
def test_on_two_ranks_a_timm_network_trains_as_on_one_and_predicts_as_logged(call, timm):
    write_splits("small", 24, 5, size=(32, 32), suffix=".png")
    outcome = on_ranks(horovodrun(2), check_two_ranks).succeeded()
    assert "does not agree" not in outcome.err
    assert summary("run")["val"]["top1"] > 90
    assert_scores_as_logged("run", "small/val")
    call(EXACT, "--out plain").succeeded()
    assert_same_weights("sync", "plain")
    call(EXACT, NORMS["ghost"], "--out ghost-alone").succeeded()
    assert_same_weights("ghost", "ghost-alone")

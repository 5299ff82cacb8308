"""The CPU kernels against torch's layers in double precision."""

import copy
import platform
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
from models.ghost_norm import use_ghost_norms
from ringdance.kernels import library, norm, pointwise, winograd
from ringdance.kernels.layers import FusedNorm2d, FusedSequential, WinogradConv2d, use_kernels
from tests.support.runs import assert_same_weights, summary


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def convolution_errors(tile, pools, images=3, channels=24, filters=40, sides=(13, 9)):
    torch.manual_seed(0)
    given = [torch.randn(images, channels, *sides), torch.randn(filters, channels, 3, 3)]
    given = [tensor.requires_grad_() for tensor in given]
    found = winograd.convolve(*given, tile, pools)
    exact = F.conv2d(*(tensor.double() for tensor in given), padding=1)
    weights = torch.randn_like(found)
    if pools:
        # Where the two largest of four nearly tie, either may win.
        best = F.unfold(exact.flatten(0, 1)[:, None], 2, stride=2).topk(2, dim=1).values
        weights *= (best[:, 0] - best[:, 1] > 0.01).view_as(weights)
        exact = F.max_pool2d(exact, 2)
    results = [(y, *torch.autograd.grad((y * weights).sum(), given)) for y in (found, exact)]
    return list(map(error, *results))


@pytest.mark.parametrize("tile", range(2, 9))
@pytest.mark.parametrize("pools", [False, True])
def test_a_convolution_and_its_gradients(tile, pools):
    limit = 2e-6 if tile <= 4 else 5e-5
    assert max(convolution_errors(tile, pools)) < limit
    assert max(convolution_errors(tile, pools, 1, 8, 8, (2, 3))) < 10 * limit


def test_several_blocks_of_tiles_on_any_number_of_threads():
    inputs, weight = torch.randn(11, 128, 17, 18), torch.randn(112, 128, 3, 3)
    model = nn.Sequential(nn.Conv2d(128, 112, 3, padding=1), nn.BatchNorm2d(112), nn.GELU())
    use_kernels(model)
    results = []
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            outputs = model(inputs.requires_grad_())
            given = [inputs, model[0].weight, *model[1].parameters()]
            results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), given)])
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert max(convolution_errors(4, False, 11, *weight.shape[1::-1], (17, 18))) < 2e-6


@pytest.mark.parametrize("pools", [False, True])
def test_one_block_of_tiles_takes_the_filters_in_slices(pools):
    assert max(convolution_errors(3, pools, 2, 104, 120, (6, 6))) < 2e-6


def errors_beside(function, exact_function, *given):
    """Of the result and of each argument's gradient."""
    given = [tensor.requires_grad_() for tensor in given]
    found, exact = function(*given), exact_function(*(tensor.double() for tensor in given))
    assert found.dtype == given[0].dtype
    weights = torch.randn_like(found)
    results = [(y, *torch.autograd.grad((y * weights).sum(), given)) for y in (found, exact)]
    return [error(one.double(), other.double()) for one, other in zip(*results, strict=True)]


LIMITS = {torch.float32: 2e-6, torch.bfloat16: 4e-3}


def pointwise_errors(dtype, pixels=(3, 17, 23), channels=96, filters=160):
    images, *sides = pixels
    inputs, weight = torch.randn(images, channels, *sides), torch.randn(filters, channels, 1, 1)
    return errors_beside(pointwise.convolve, F.conv2d, inputs.to(dtype), weight)


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("sizes", [(), ((1, 1, 1), 32, 32), ((2, 5, 3), 1056, 544)], ids=str)
def test_a_pointwise_convolution_and_its_gradients(dtype, sizes):
    torch.manual_seed(0)
    assert max(pointwise_errors(dtype, *sizes)) < LIMITS[dtype]


def test_winograds_method_on_bfloat16_rounds_only_what_it_stores():
    given = torch.randn(3, 24, 13, 9).bfloat16(), torch.randn(40, 24, 3, 3)
    convolve, exact = partial(winograd.convolve, tile=8), partial(F.conv2d, padding=1)
    *of_activations, of_weight = errors_beside(convolve, exact, *given)
    assert max(of_activations) < 4e-3 and of_weight < 5e-5


def residual_errors(dtype, activation):
    layer = nn.BatchNorm2d(24)

    def exact(inputs, residual):
        return activation(F.batch_norm(inputs, None, None, training=True) + residual)

    def fused(inputs, residual):
        return norm.normalise(inputs, layer, [5], activation, residual)

    return errors_beside(fused, exact, *(torch.randn(5, 24, 7, 9).to(dtype) for _ in range(2)))


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()], ids=str)
def test_a_norm_with_a_residual(dtype, activation):
    torch.manual_seed(0)
    assert max(residual_errors(dtype, activation)) < LIMITS[dtype]


@pytest.mark.parametrize("in_bf16", [False, True])
def test_a_bottleneck_keeps_its_gradients_on_any_number_of_threads(in_bf16):
    torch.manual_seed(0)
    plain = models.create_model("resnet50", 2).layer1[:2].to(memory_format=torch.channels_last)
    fast, inputs = copy.deepcopy(plain), torch.randn(6, 64, 12, 12)
    use_kernels(fast)

    def results(model, threads, in_bf16):
        torch.set_num_threads(threads)
        with torch.autocast("cpu", enabled=in_bf16):
            outputs = model(inputs)
        grads = torch.autograd.grad(outputs.float().square().sum(), model.parameters())
        return outputs, torch.cat([grad.flatten() for grad in grads])

    several, found = results(fast, 3, in_bf16), results(fast, 1, in_bf16)
    torch.testing.assert_close(several, found, rtol=0, atol=0)
    exact, of_torch = results(plain, 1, False), results(plain, 1, in_bf16)
    assert found[0].dtype == of_torch[0].dtype
    for own, wanted, torchs in zip(found, exact, of_torch, strict=True):
        assert 0 < error(own, wanted) < 1e-3 + 1.5 * error(torchs, wanted)


def norm_errors(activation, ghost_size):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.BatchNorm2d(24, momentum=0.3), activation)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=2)
    use_ghost_norms(plain, ghost_size)
    fused = copy.deepcopy(plain)
    use_kernels(fused)
    assert isinstance(fused[0], FusedNorm2d) and isinstance(fused, FusedSequential)
    inputs, weights = torch.randn(11, 24, 7, 9) + 20, torch.randn(11, 24, 7, 9)
    results = []
    for model, given in ((fused, inputs.clone()), (plain.double(), inputs.double())):
        outputs = model(given.requires_grad_())
        grads = torch.autograd.grad((outputs * weights).sum(), [given, *model.parameters()])
        results.append([outputs, *grads, *(buffer.double() for buffer in model.buffers())])
    return list(map(error, *results))


@pytest.mark.parametrize("ghost_size", [0, 4])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.GELU(), nn.CELU(0.3)], ids=str)
def test_a_norm_with_its_activation(activation, ghost_size):
    assert max(norm_errors(activation, ghost_size)) < 1e-5


@pytest.mark.parametrize("arch", ["airbench96", "resnet_bag_of_tricks", "resnet18", "vgg11_bn"])
def test_a_network_keeps_its_state_and_its_function(arch):
    torch.manual_seed(0)
    plain = models.create_model(arch, 10).to(memory_format=torch.channels_last)
    fast, inputs = copy.deepcopy(plain), torch.randn(8, 3, 32, 32)
    use_kernels(fast)
    assert any(isinstance(layer, WinogradConv2d) for layer in fast.modules())
    with torch.no_grad():
        assert 0 < error(fast(inputs), plain(inputs)) < 1e-3
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
        fast.load_state_dict(plain.state_dict())
        assert error(fast.eval()(inputs), plain.eval()(inputs)) < 1e-5
        assert torch.equal(fast.double()(inputs[:1].double()), plain.double()(inputs[:1].double()))


def test_nan_is_not_lost_in_pooling_or_in_an_activation():
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()]
    model, inputs = nn.Sequential(*layers), torch.randn(8, 64, 8, 8)
    use_kernels(model)
    inputs[3, 5, 7, 7] = float("nan")
    assert model(inputs).isnan().all()


@pytest.fixture
def built_anew():
    def forget():
        library.load.cache_clear(), library._folder.cache_clear(), library._failures.clear()

    forget()
    yield
    forget()


def test_without_a_compiler_the_run_is_torchs(call, cifar, monkeypatch, built_anew):
    flags = "--recipe cifar-quick --precision fp32 --global-batch-size 20 --stop-after-steps 2"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert call(cifar, flags, "--out missing").succeeded().err.count("cannot be built") == 1
    assert not call(cifar, flags, "--out off --cpu-kernels off").succeeded().err
    assert_same_weights("missing", "off", 0)
    assert summary("missing")["steps"] == 2


@pytest.mark.long
def test_a_damaged_or_unwritable_cache(monkeypatch, tmp_path, built_anew):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library._folder().mkdir(parents=True)
    (library._folder() / "norm.so").write_text("damaged")
    assert max(norm_errors(nn.ReLU(), 0)) < 1e-5
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    library._folder.cache_clear()
    assert library.build("norm").forward


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(monkeypatch, built_anew, level):
    monkeypatch.setenv("CXXFLAGS", f"-march={level}")
    assert max(convolution_errors(4, True) + convolution_errors(4, False)) < 2e-6
    assert max(norm_errors(nn.GELU(), 4)) < 1e-5
    assert max(convolution_errors(3, True)) < 2e-6
    for dtype, limit in LIMITS.items():
        assert max(pointwise_errors(dtype) + residual_errors(dtype, nn.ReLU())) < limit

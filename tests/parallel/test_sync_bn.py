"""Which norms SyncBatchNorm converts, and its path for GPUs, run here on CPU tensors."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from parallel import SoloGroup, SyncBatchNorm, convert_sync_batch_norm, sync_bn, sync_bn_gpu
from tests.support.runs import assert_close


class WithAnIdleRank(SoloGroup):
    size = 2


class Doubling(nn.BatchNorm2d):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def test_timms_norm_keeps_its_dropout_and_activation():
    layers = pytest.importorskip("timm.layers")
    plain = layers.BatchNormAct2d(4, act_layer=nn.PReLU, drop_layer=nn.Dropout).double()
    images = torch.randn(5, 4, 3, 3, dtype=torch.float64)
    alone = SyncBatchNorm(copy.deepcopy(plain), WithAnIdleRank())
    inside = convert_sync_batch_norm(nn.Sequential(copy.deepcopy(plain)), WithAnIdleRank())
    convert_sync_batch_norm(inside, WithAnIdleRank())
    results = []
    for layer in (plain, alone, inside[0]):
        torch.manual_seed(0)
        results.append([layer(images), layer.eval()(images), layer.state_dict()])
    assert_close(results[1:], [results[0]] * 2, 1e-12)


def test_a_norm_is_converted_in_every_place_that_has_it():
    norm = nn.BatchNorm2d(4)
    model = nn.Sequential(norm, norm, nn.Sequential(norm))
    keys = list(model.state_dict())
    convert_sync_batch_norm(model, SoloGroup())
    assert isinstance(model[0], SyncBatchNorm) and model[0] is model[1] is model[2][0]
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("norm", [Doubling(4), nn.LazyBatchNorm2d()], ids=["own forward", "lazy"])
def test_any_other_norm_is_refused_and_nothing_is_changed(norm):
    model = nn.Sequential(nn.BatchNorm2d(4), norm)
    with pytest.raises(ValueError, match=f"1 is a {type(norm).__name__}"):
        convert_sync_batch_norm(model, SoloGroup())
    assert type(model[0]) is nn.BatchNorm2d


def kernels_by_their_definition():
    """torch has these four for CUDA alone. Here they follow the formulas in its source."""

    def wide(values):
        return values.to(torch.promote_types(values.dtype, torch.float32)).transpose(1, -1)

    def rows(values):
        return wide(values).flatten(0, -2)

    def stats(inputs, eps):
        return rows(inputs).mean(0), (rows(inputs).var(0, correction=0) + eps).rsqrt()

    def elemt(inputs, weight, bias, mean, invstd, eps):
        outputs = (wide(inputs) - mean) * invstd * weight + bias
        return torch.empty_like(inputs).copy_(outputs.transpose(1, -1))

    def backward_reduce(grad, inputs, mean, invstd, weight, input_g, weight_g, bias_g):
        sum_dy, sum_dy_xmu = rows(grad).sum(0), (rows(grad) * (rows(inputs) - mean)).sum(0)
        return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()

    def backward_elemt(grad, inputs, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
        assert count.dtype == torch.int32
        slope = invstd**2 * sum_dy_xmu / count.sum()
        centred = wide(grad) - sum_dy / count.sum() - (wide(inputs) - mean) * slope
        return (centred * invstd * weight).transpose(1, -1).to(inputs.dtype)

    kernels = (stats, elemt, backward_reduce, backward_elemt)
    return {f"batch_norm_{kernel.__name__}": kernel for kernel in kernels}


def take_the_gpu_path(patch, has_kernels):
    patch.setattr(sync_bn, "_GPU_TYPES", ("cpu",))
    patch.setattr(sync_bn_gpu, "_TRIALS", sync_bn_gpu._Trials())
    if has_kernels:
        for name, kernel in kernels_by_their_definition().items():
            patch.setattr(torch, name, kernel)


def small_network():
    torch.manual_seed(0)
    layers = [nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    layers += [nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1d(5, affine=False, momentum=None)]
    network = nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Linear(5, 2))
    network[2].weight.data = torch.tensor([0, -1, 0.5, 2])
    return network.double().to(memory_format=torch.channels_last)


def assert_trains_as_one_batch(group, shares):
    whole = small_network()
    shared = convert_sync_batch_norm(copy.deepcopy(whole), group)
    for counts in shares:
        images = torch.randn(sum(counts), 3, 4, 4, dtype=torch.float64) + 10
        whole(images).square().sum().backward()
        shared(images.split(counts)[group.rank]).square().sum().backward()
    sums = [group.sum_(parameter.grad.contiguous()) for parameter in shared.parameters()]
    assert_close(sums, [parameter.grad for parameter in whole.parameters()], 1e-9)
    assert_close(shared.state_dict(), whole.state_dict(), 1e-9)


def check_the_gpu_path_when_one_rank_falls_back(group):
    """On two ranks. tests/training/test_conversions.py launches it."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        take_the_gpu_path(patch, has_kernels=group.rank == 0)
        assert_trains_as_one_batch(group, [[5, 2], [0, 4], [3, 0]])
    assert sum("failed their check" in str(one.message) for one in caught) == group.rank


@pytest.mark.parametrize("name", kernels_by_their_definition())
def test_a_kernel_that_computes_something_else_is_not_used(monkeypatch, name):
    take_the_gpu_path(monkeypatch, has_kernels=True)
    kernel = getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda first, *rest: kernel(first * 1.01, *rest))
    with pytest.warns(UserWarning, match="differs from the plain one") as caught:
        assert_trains_as_one_batch(WithAnIdleRank(), [[5], [4]])
    assert len(caught) == 1


@pytest.mark.parametrize("name", kernels_by_their_definition())
def test_the_installed_torch_accepts_the_arguments_of_each_kernel(monkeypatch, name):
    """It parses the arguments first, and only then finds that it has no kernel for a CPU."""
    real = getattr(torch, name)
    take_the_gpu_path(monkeypatch, has_kernels=True)
    monkeypatch.setattr(torch, name, real)
    with pytest.raises(NotImplementedError, match=f"aten::{name}"):
        sync_bn_gpu._trial_results(sync_bn_gpu.CudaPasses(), torch.zeros(2, 3, 4, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gpu_path_saves_half_precision_and_reads_nothing_on_the_host(monkeypatch, dtype):
    take_the_gpu_path(monkeypatch, has_kernels=True)
    plain, operations, saved = nn.BatchNorm2d(8, momentum=None), [], []
    layer = SyncBatchNorm(copy.deepcopy(plain), WithAnIdleRank())
    inputs = torch.randn(6, 5, 5, 8).permute(0, 3, 1, 2).to(dtype).requires_grad_()
    torch.testing.assert_close(layer(inputs), plain(inputs))

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    def save(tensor):
        saved.append(tensor)
        return tensor

    with Recording(), torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        layer(inputs).sum().backward()
    assert operations and torch.ops.aten._local_scalar_dense.default not in operations
    assert [t.data_ptr() for t in saved if t.numel() > 8] == [inputs.data_ptr()]

"""Networks that use their layers in unusual ways compute the same with the CPU kernels."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from ringdance.kernels import norm, winograd
from ringdance.kernels.layers import use_kernels

WIDTH = 64


def convolution():
    return nn.Conv2d(WIDTH, WIDTH, 3, padding=1)


class OneByOne(nn.Module):
    """Takes each child's output, as a feature extractor does."""

    def __init__(self):
        super().__init__()
        self.chain = nn.Sequential(convolution(), nn.MaxPool2d(2), nn.BatchNorm2d(WIDTH), nn.ReLU())

    def forward(self, inputs):
        taps = []
        for layer in self.chain:
            inputs = layer(inputs)
            taps.append(inputs.mean((2, 3)))
        return torch.cat(taps)


class Viewed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, inputs):
        return self.layer(inputs).view(len(inputs), -1)


def shared_norm():
    layer = nn.BatchNorm2d(WIDTH)
    return nn.Sequential(layer, nn.ReLU(), convolution(), layer)


def shared_convolution():
    layer = convolution()
    return nn.Sequential(layer, nn.MaxPool2d(2), layer)


def norm_shared_with_a_block():
    block = BasicBlock(WIDTH, WIDTH)
    return nn.Sequential(block, block.bn1)


def hooked_norm():
    layer = nn.BatchNorm2d(WIDTH)
    layer.register_forward_hook(lambda layer, inputs, outputs: outputs - 1)
    return nn.Sequential(layer, nn.ReLU())


NETWORKS = {
    "children called one by one": OneByOne,
    "shared norm": shared_norm,
    "shared convolution": shared_convolution,
    "norm shared with a block": norm_shared_with_a_block,
    "hook between two layers": hooked_norm,
    "view after a norm": lambda: Viewed(nn.BatchNorm2d(WIDTH)),
    "view after a convolution": lambda: Viewed(convolution()),
    "bottleneck": lambda: Bottleneck(WIDTH, WIDTH // 4),
}


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_statistics_are_torchs(name, times):
    torch.manual_seed(0)
    plain = NETWORKS[name]()
    fast, images = copy.deepcopy(plain), torch.randn(8, WIDTH, 8, 8)
    for _ in range(times):
        use_kernels(fast)
    results = []
    for model in (fast, plain):
        inputs = images.clone().requires_grad_()
        outputs = model(inputs)
        outputs.sin().sum().backward()
        results.append([outputs, inputs.grad, model.state_dict(), model.eval()(images)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_neighbours_still_share_one_kernel(monkeypatch):
    calls = []
    convolve, normalise = winograd.convolve, norm.normalise
    monkeypatch.setattr(winograd, "convolve", lambda *a: calls.append(a[-1]) or convolve(*a))
    monkeypatch.setattr(norm, "normalise", lambda *a: calls.append(type(a[3])) or normalise(*a))
    model = nn.Sequential(OneByOne().chain, BasicBlock(WIDTH, WIDTH))
    use_kernels(model)
    model(torch.randn(8, WIDTH, 16, 16))
    assert calls == [True, nn.ReLU, False, nn.ReLU, False, nn.ReLU]

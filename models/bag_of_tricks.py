"""ResNetBagOfTricks: David Page's small ResNet, as cifar10-fast-simple has it."""

from collections import OrderedDict

from torch import Tensor, nn

from .layers import Scale, shift_only_norm
from .whitening import PatchWhitening


def _unit(in_channels: int, out_channels: int, size: int = 3, pools: bool = False) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=False),
        *([nn.MaxPool2d(2)] if pools else []),
        shift_only_norm(out_channels),
        nn.CELU(0.3),
    )


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_unit(channels, channels), _unit(channels, channels))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.branch(inputs)


def resnet_bag_of_tricks(small_stem: bool) -> nn.Module:
    """Build the network of the "bag of tricks" recipe for CIFAR."""
    size, stride, padding = (3, 1, 1) if small_stem else (4, 4, 0)
    whitening = PatchWhitening(
        size, stride, eps=0.01, padding=padding, both_signs=False, sample_images=10_000
    )
    features = nn.Sequential(
        whitening,
        _unit(whitening.out_channels, 64, size=1),
        _unit(64, 128, pools=True),
        _Residual(128),
        _unit(128, 256, pools=True),
        _unit(256, 512, pools=True),
        _Residual(512),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        Scale(0.125),  # On the features, since a sharded classifier's logits take no arithmetic.
    )
    return nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(512, 1, bias=False)))

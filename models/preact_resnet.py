"""ResNet with normalisation and ReLU before each convolution (He et al. 2016).

Layers are named as in timm's resnetv2, so that its weights load.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import convolution, resnet_stem

_DEPTHS = {
    "preact_resnet18": (2, 2, 2, 2),
    "preact_resnet34": (3, 4, 6, 3),
    "preact_resnet50": (3, 4, 6, 3),
    "preact_resnet101": (3, 4, 23, 3),
    "preact_resnet152": (3, 8, 36, 3),
}
NAMES = tuple(_DEPTHS)


class PreActivationBlock(nn.Module):
    """A residual block whose norms and activations come before its convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.downsample = None
        if stride != 1 or in_channels != out_channels:
            projection = convolution(in_channels, out_channels, 1, stride)
            self.downsample = nn.Sequential(OrderedDict(conv=projection))
        width = out_channels // 4 if bottleneck else out_channels
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = convolution(in_channels, width, *((1, 1) if bottleneck else (3, stride)))
        self.norm2 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, 3, stride if bottleneck else 1)
        if bottleneck:
            self.norm3 = nn.BatchNorm2d(width)
            self.conv3 = convolution(width, out_channels, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        activated = F.relu(self.norm1(inputs), inplace=True)
        branch = self.conv2(F.relu(self.norm2(self.conv1(activated)), inplace=True))
        if self.bottleneck:
            branch = self.conv3(F.relu(self.norm3(branch), inplace=True))
        return branch + (inputs if self.downsample is None else self.downsample(activated))


def preactivation_network(
    channels: int, widths: Sequence[int], depths: Sequence[int], bottleneck: bool, small_stem: bool
) -> nn.Module:
    """A stem of `channels`, then stages. Each after the first halves the resolution."""
    conv, pool = resnet_stem(channels, small_stem)
    stages = nn.Sequential()
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        blocks = nn.Sequential()
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            blocks.append(PreActivationBlock(channels, width, stride, bottleneck))
            channels = width
        stages.append(nn.Sequential(OrderedDict(blocks=blocks)))
    head = OrderedDict(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1)
    )
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(OrderedDict(conv=conv, pool=pool)),
            stages=stages,
            norm=nn.BatchNorm2d(channels),
            relu=nn.ReLU(inplace=True),
            head=nn.Sequential(head),
        )
    )


def preact_resnet(name: str, small_stem: bool) -> nn.Module:
    """Build the pre-activation ResNet of that name."""
    bottleneck = name not in ("preact_resnet18", "preact_resnet34")
    widths = (256, 512, 1024, 2048) if bottleneck else (64, 128, 256, 512)
    return preactivation_network(64, widths, _DEPTHS[name], bottleneck, small_stem)

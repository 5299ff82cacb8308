"""Deep Layer Aggregation (Yu et al. 2018). Layers are named as in timm, so its weights load."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import convolution

# The output channels and the depth of each tree.
_TREES = {
    "dla34": ((64, 1), (128, 2), (256, 2), (512, 1)),
    "dla60": ((128, 1), (256, 2), (512, 3), (1024, 1)),
}
NAMES = tuple(_TREES)


def _unit(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = convolution(in_channels, out_channels, size, stride)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Block(nn.Module):
    """A residual block whose shortcut comes from its tree."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        width = out_channels // 2 if bottleneck else out_channels
        self.conv1 = convolution(in_channels, width, *((1, 1) if bottleneck else (3, stride)))
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, 3, stride if bottleneck else 1)
        self.bn2 = nn.BatchNorm2d(width)
        if bottleneck:
            self.conv3 = convolution(width, out_channels, 1)
            self.bn3 = nn.BatchNorm2d(out_channels)

    def zero_init_last(self) -> None:
        nn.init.zeros_((self.bn3 if self.bottleneck else self.bn2).weight)

    def forward(self, inputs: Tensor, shortcut: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(inputs)), inplace=True)))
        if self.bottleneck:
            branch = self.bn3(self.conv3(F.relu(branch, inplace=True)))
        return F.relu(branch + shortcut, inplace=True)


class Tree(nn.Module):
    """Two subtrees in a row, or at depth 1 two blocks and the root that merges them.

    The last root also merges the `carried` channels: each earlier subtree's output, and the input
    itself with `merge_input`.
    """

    def __init__(
        self,
        depth: int,
        in_channels: int,
        out_channels: int,
        stride: int,
        bottleneck: bool,
        merge_input: bool = False,
        carried: int = 0,
    ) -> None:
        super().__init__()
        self.depth, self.merge_input = depth, merge_input
        carried += in_channels if merge_input else 0
        # Rounds up as the strided convolution does, so that odd sizes work.
        self.downsample = nn.MaxPool2d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
        self.tree1: nn.Module
        self.tree2: nn.Module
        if depth > 1:
            self.tree1 = Tree(depth - 1, in_channels, out_channels, stride, bottleneck)
            self.tree2 = Tree(
                depth - 1, out_channels, out_channels, 1, bottleneck, carried=carried + out_channels
            )
            return
        self.tree1 = Block(in_channels, out_channels, stride, bottleneck)
        self.tree2 = Block(out_channels, out_channels, 1, bottleneck)
        self.project = nn.Sequential()
        if in_channels != out_channels:
            self.project.append(convolution(in_channels, out_channels, 1))
            self.project.append(nn.BatchNorm2d(out_channels))
        conv, norm, relu = _unit(2 * out_channels + carried, out_channels, 1)
        self.root = nn.Sequential(OrderedDict(conv=conv, bn=norm, relu=relu))

    def forward(self, inputs: Tensor, carried: tuple[Tensor, ...] = ()) -> Tensor:
        if self.merge_input:
            carried = (*carried, self.downsample(inputs))
        if self.depth > 1:
            first = self.tree1(inputs)
            return self.tree2(first, (*carried, first))
        first = self.tree1(inputs, self.project(self.downsample(inputs)))
        return self.root(torch.cat([self.tree2(first, first), first, *carried], dim=1))


def dla(name: str, small_stem: bool) -> nn.Module:
    """Build a Deep Layer Aggregation network."""
    early_stride = 1 if small_stem else 2
    channels = 32
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        base_layer=_unit(3, 16, 3 if small_stem else 7),
        level0=_unit(16, 16, 3),
        level1=_unit(16, channels, 3, early_stride),
    )
    for level, (width, depth) in enumerate(_TREES[name], start=2):
        stride = early_stride if level == 2 else 2
        tree = Tree(depth, channels, width, stride, name != "dla34", merge_input=level > 2)
        layers[f"level{level}"], channels = tree, width
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1))
    return nn.Sequential(layers)

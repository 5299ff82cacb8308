"""ResNeXt (Xie et al. 2017): torchvision's, and the paper's three-stage ones for CIFAR."""

from collections import OrderedDict

from torch import nn

from .layers import convolution, resnet_stem

TORCHVISION_NAMES = ("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d")
NAMES = ("resnext29_2x64d", "resnext29_8x64d", "resnext29_32x4d")


def resnext29(name: str, small_stem: bool) -> nn.Module:
    """Build the ResNeXt whose `name` ends in GROUPSxWIDTHd, with torchvision's layer names."""
    from torchvision.models.resnet import Bottleneck

    groups, group_width = map(int, name.removeprefix("resnext29_").removesuffix("d").split("x"))
    channels = 64
    conv, pool = resnet_stem(channels, small_stem)
    layers = OrderedDict(
        conv1=conv, bn1=nn.BatchNorm2d(channels), relu=nn.ReLU(inplace=True), maxpool=pool
    )
    for stage, (planes, stride) in enumerate([(64, 1), (128, 2), (256, 2)], start=1):
        width = planes * Bottleneck.expansion
        projection = nn.Sequential(convolution(channels, width, 1, stride), nn.BatchNorm2d(width))
        blocks = [Bottleneck(channels, planes, stride, projection, groups, group_width)]
        blocks += [Bottleneck(width, planes, 1, None, groups, group_width) for _ in range(2)]
        for block in blocks:
            for layer in (block.conv1, block.conv2, block.conv3):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        layers[f"layer{stage}"], channels = nn.Sequential(*blocks), width
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1))
    return nn.Sequential(layers)

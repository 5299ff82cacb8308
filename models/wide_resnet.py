"""Wide ResNets (Zagoruyko and Komodakis 2016): torchvision's, and the three-stage ones."""

from torch import nn

from .preact_resnet import preactivation_network

TORCHVISION_NAMES = ("wide_resnet50_2", "wide_resnet101_2")
NAMES = ("wrn_16_8", "wrn_28_2", "wrn_28_10", "wrn_40_2", "wrn_40_4")


def wide_resnet(name: str, small_stem: bool) -> nn.Module:
    """Build the Wide ResNet whose `name` is wrn_DEPTH_WIDENING. It has no dropout."""
    depth, widening = map(int, name.split("_")[1:])
    widths = [width * widening for width in (16, 32, 64)]
    return preactivation_network(16, widths, [(depth - 4) // 6] * 3, False, small_stem)

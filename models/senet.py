"""SENet (Hu et al. 2018): torchvision's ResNets, with a gate on each block's channels.

Layers are named and sized as in timm, so that its weights load.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from .resnet import resnet

NAMES = ("seresnet18", "seresnet34", "seresnet50", "seresnet101", "seresnext50_32x4d")

_REDUCTION = 16
_FEWEST_SQUEEZED_CHANNELS = 8


class GatedBlock(nn.Module):
    """Takes over the layers of a torchvision block, which has no place for a gate."""

    conv1: nn.Conv2d
    bn1: nn.BatchNorm2d
    conv2: nn.Conv2d
    bn2: nn.BatchNorm2d
    conv3: nn.Conv2d
    bn3: nn.BatchNorm2d

    def __init__(self, block: nn.Module) -> None:
        from torchvision.ops import SqueezeExcitation

        super().__init__()
        for name, layer in block.named_children():
            if name.startswith(("conv", "bn")):
                self.add_module(name, layer)
        self.bottleneck = hasattr(block, "conv3")
        channels = (self.conv3 if self.bottleneck else self.conv2).out_channels
        squeezed = max(_FEWEST_SQUEEZED_CHANNELS, channels // _REDUCTION)
        self.se = SqueezeExcitation(channels, squeezed)
        self.downsample = dict(block.named_children()).get("downsample", nn.Identity())

    def zero_init_last(self) -> None:
        nn.init.zeros_((self.bn3 if self.bottleneck else self.bn2).weight)

    def forward(self, inputs: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(inputs)), inplace=True)))
        if self.bottleneck:
            branch = self.bn3(self.conv3(F.relu(branch, inplace=True)))
        return F.relu(self.se(branch) + self.downsample(inputs), inplace=True)


def senet(name: str, small_stem: bool) -> nn.Module:
    """Build a ResNet with squeeze-and-excitation blocks."""
    model = resnet(name.removeprefix("se"), small_stem)
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        blocks = model.get_submodule(stage).children()
        model.set_submodule(stage, nn.Sequential(*map(GatedBlock, blocks)))
    return model

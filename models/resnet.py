"""torchvision's ResNet, with the usual stem for small images."""

from torch import nn


def resnet18(small_stem: bool) -> nn.Module:
    import torchvision  # Takes a second, which the other families need not pay.

    model = torchvision.models.resnet18(num_classes=1)
    if small_stem:
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    return model

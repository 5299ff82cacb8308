"""torchvision's ResNet, with the usual stem for small images."""

from torch import nn

from .layers import resnet_stem

NAMES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def resnet(name: str, small_stem: bool) -> nn.Module:
    """Build any network of torchvision's ResNet class, which includes wide ones and ResNeXts."""
    import torchvision  # Takes a second, which the other families need not pay.

    model = torchvision.models.get_model(name, num_classes=1)
    if small_stem:
        model.conv1, model.maxpool = resnet_stem(64, small_stem)
    return model


def resnet18(small_stem: bool) -> nn.Module:
    """Build ResNet-18."""
    return resnet("resnet18", small_stem)

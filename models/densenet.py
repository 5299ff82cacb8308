"""torchvision's DenseNet. As in the paper, the small stem is a bare convolution."""

from torch import nn

from .layers import convolution

NAMES = ("densenet121", "densenet161", "densenet169", "densenet201")


def densenet(name: str, small_stem: bool) -> nn.Module:
    """Build the DenseNet of that name."""
    import torchvision

    model = torchvision.models.get_model(name, num_classes=1)
    if small_stem:
        features = model.features
        features.conv0 = convolution(3, features.conv0.out_channels, 3)
        del features.norm0, features.relu0, features.pool0
    return model

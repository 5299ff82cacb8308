"""torchvision's MobileNetV2. The small stem leaves out its first two strides."""

from torch import nn

from .layers import remove_strides


def mobilenet_v2(small_stem: bool) -> nn.Module:
    """Build MobileNetV2."""
    import torchvision

    model = torchvision.models.mobilenet_v2(num_classes=1)
    if small_stem:
        remove_strides(model.features[0], model.features[2])
    return model

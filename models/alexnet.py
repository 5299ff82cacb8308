"""torchvision's AlexNet."""

from torch import nn


def alexnet(small_stem: bool) -> nn.Module:
    """Build AlexNet."""
    import torchvision

    model = torchvision.models.alexnet(num_classes=1)
    if small_stem:
        model.features[0] = nn.Conv2d(3, 64, 3, padding=1)
        model.avgpool = nn.AdaptiveAvgPool2d(3)  # What three poolings leave of 32 pixels.
        model.classifier[1] = nn.Linear(256 * 3 * 3, 4096)
    return model

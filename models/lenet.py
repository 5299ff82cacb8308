"""LeNet-5 for colour images: no BatchNorm and no dropout, so it suits exact comparisons."""

from collections import OrderedDict

from torch import nn


def lenet(small_stem: bool) -> nn.Module:
    """62,006 parameters with ten classes. It has one stem; larger images are pooled down."""
    features = nn.Sequential(
        nn.Conv2d(3, 6, 5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(5),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 120),
        nn.ReLU(inplace=True),
        nn.Linear(120, 84),
        nn.ReLU(inplace=True),
    )
    return nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(84, 1)))

"""A narrow network for runs of a few epochs, after the design of Keller Jordan's airbench."""

from collections import OrderedDict

import torch
from torch import nn

from models.whitening import PatchWhitening

_WIDTHS = (32, 96, 128)


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Starts by passing its input through, so that the whitened signal reaches every depth."""
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    with torch.no_grad():
        nn.init.dirac_(layer.weight[:in_channels])
    return layer


def _norm(channels: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels, momentum=0.2)
    layer.weight.requires_grad_(False)  # The next normalisation would undo a learnt scale.
    return layer


def _stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(in_channels, out_channels),
        nn.MaxPool2d(2),
        _norm(out_channels),
        nn.GELU(),
        _convolution(out_channels, out_channels),
        _norm(out_channels),
        nn.GELU(),
    )


def quicknet(small_stem: bool) -> nn.Module:
    whitening = PatchWhitening(2) if small_stem else PatchWhitening(4, stride=4)
    stages = map(_stage, (whitening.out_channels, *_WIDTHS), _WIDTHS)
    features = nn.Sequential(whitening, nn.GELU(), *stages, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    classifier = nn.Linear(_WIDTHS[-1], 1, bias=False)
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))

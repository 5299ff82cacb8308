"""Networks for runs of a few epochs, after Keller Jordan's airbench. quicknet is a narrow one."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .layers import Scale, shift_only_norm
from .whitening import PatchWhitening

Norm = Callable[[int], nn.BatchNorm2d]


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Starts by passing its input through, so that the whitened signal reaches every depth."""
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    with torch.no_grad():
        nn.init.dirac_(layer.weight[:in_channels])
    return layer


def _stage(in_channels: int, out_channels: int, norm: Norm) -> nn.Sequential:
    return nn.Sequential(
        _convolution(in_channels, out_channels),
        nn.MaxPool2d(2),
        norm(out_channels),
        nn.GELU(),
        _convolution(out_channels, out_channels),
        norm(out_channels),
        nn.GELU(),
    )


class _ResidualStage(nn.Module):
    """A third convolution, and a skip around the last two."""

    def __init__(self, in_channels: int, out_channels: int, norm: Norm) -> None:
        super().__init__()
        layers = list(_stage(in_channels, out_channels, norm))
        self.entry = nn.Sequential(*layers[:4])
        self.branch = nn.Sequential(
            *layers[4:], _convolution(out_channels, out_channels), norm(out_channels)
        )
        self.activation = nn.GELU()

    def forward(self, inputs: Tensor) -> Tensor:
        entered = self.entry(inputs)
        return self.activation(entered + self.branch(entered))


def _network(
    whitening: PatchWhitening,
    widths: Sequence[int],
    norm: Norm,
    stage: Callable[[int, int, Norm], nn.Module] = _stage,
    last: Sequence[nn.Module] = (),
) -> nn.Module:
    sides = zip((whitening.out_channels, *widths), widths, strict=False)
    stages = [stage(before, after, norm) for before, after in sides]
    features = nn.Sequential(
        whitening, nn.GELU(), *stages, nn.AdaptiveMaxPool2d(1), nn.Flatten(), *last
    )
    classifier = nn.Linear(widths[-1], 1, bias=False)
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))


def _whitening(small_stem: bool, bias: bool = True, sample_images: int = 5000) -> PatchWhitening:
    size, stride = (2, 1) if small_stem else (4, 4)
    return PatchWhitening(size, stride, bias=bias, sample_images=sample_images)


def quicknet(small_stem: bool) -> nn.Module:
    """Build the small network of the cifar-quick recipe."""
    whitening = _whitening(small_stem, bias=False, sample_images=2000)
    return _network(whitening, (32, 96, 128), lambda width: shift_only_norm(width, momentum=0.2))


def airbench94(small_stem: bool) -> nn.Module:
    """The published logits are divided by 256. The recipe puts that into the classifier itself."""
    return _network(
        _whitening(small_stem), (64, 256, 256), lambda width: shift_only_norm(width, 1e-12, 0.4)
    )


def airbench96(small_stem: bool) -> nn.Module:
    """Build the network of the cifar-96 recipe."""
    whitening, widths = _whitening(small_stem), (128, 384, 512)
    return _network(
        whitening, widths, lambda w: shift_only_norm(w, 1e-12), _ResidualStage, [Scale(1 / 9)]
    )

"""The pieces that several families share."""

from torch import Tensor, nn


def convolution(in_channels: int, out_channels: int, size: int, stride: int = 1) -> nn.Conv2d:
    """Padded to keep the resolution, without bias, and with He's initialisation."""
    layer = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def resnet_stem(channels: int, small_stem: bool) -> tuple[nn.Conv2d, nn.Module]:
    """The first convolution and its pooling. The large stem divides the resolution by four."""
    if small_stem:
        return convolution(3, channels, 3), nn.Identity()
    return convolution(3, channels, 7, stride=2), nn.MaxPool2d(3, stride=2, padding=1)


def shift_only_norm(channels: int, eps: float = 1e-5, momentum: float = 0.1) -> nn.BatchNorm2d:
    """Make a BatchNorm that learns its bias, but not its scale."""
    layer = nn.BatchNorm2d(channels, eps, momentum)
    layer.weight.requires_grad_(False)  # The next normalisation would undo a learnt scale.
    return layer


class Scale(nn.Module):
    """Multiplies its input by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor


def remove_strides(*parts: nn.Module) -> None:
    """Give all convolutions in `parts` a stride of 1, so that small images keep their size."""
    for part in parts:
        for layer in part.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)

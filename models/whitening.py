"""A frozen first layer that decorrelates image patches, which speeds up short runs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .image_sizes import ImageSize, sides

_SAMPLE_SIDE = 32  # Of larger images, fewer give as many patches.


class PatchWhitening(nn.Conv2d):
    """Projects patches on their principal axes, at unit variance.

    With `both_signs` each axis comes twice, so that the activation after it loses nothing.
    """

    def __init__(
        self,
        kernel_size: int,
        stride: int = 1,
        eps: float = 5e-4,
        *,
        padding: int = 0,
        bias: bool = False,
        both_signs: bool = True,
        sample_images: int = 2000,
    ) -> None:
        filters = (1 + both_signs) * 3 * kernel_size**2
        super().__init__(3, filters, kernel_size, stride, padding, bias=bias)
        self.weight.requires_grad_(False)
        self.eps, self.sample_images, self.learns_bias = eps, sample_images, True

    def forward(self, inputs: Tensor) -> Tensor:
        bias = self.bias if self.bias is None or self.learns_bias else self.bias.detach()
        return self._conv_forward(inputs, self.weight, bias)

    @torch.no_grad()
    def fit(self, images: Tensor) -> None:
        """`images` (N x 3 x H x W) are normalised as in training."""
        moment, count = torch.zeros(()).double(), 0
        for part in images.cpu().split(100):
            patches = F.unfold(part.double(), self.weight.shape[-1]).transpose(1, 2).flatten(0, 1)
            moment, count = moment + patches.T @ patches, count + len(patches)
        variances, axes = torch.linalg.eigh(moment / count)
        # The solver may return either sign, and symmetric patches tie for the largest entry.
        axes *= (torch.arange(1, len(axes) + 1).double().sqrt() @ axes).sign()
        filters = (axes / (variances + self.eps).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters])[: len(self.weight)].view_as(self.weight))


def initialise_from_data(
    model: nn.Module, first_inputs: Callable[[int], Tensor], image_size: ImageSize
) -> None:
    """Fit the layers that start from the data. `first_inputs(n)` gives up to n training inputs."""
    height, width = sides(image_size)
    for layer in model.modules():
        if isinstance(layer, PatchWhitening):
            count = layer.sample_images * _SAMPLE_SIDE**2 // max(height * width, _SAMPLE_SIDE**2)
            layer.fit(first_inputs(max(1, count)))

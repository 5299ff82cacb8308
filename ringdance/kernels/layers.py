"""Putting the kernels into any network. Its state dict stays as it is.

Each layer keeps its own function. Two layers are fused only by the container that calls one right
after the other, so a layer may also be shared, or be called by itself.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ringdance.kernels import norm, pointwise, winograd
from ringdance.kernels.library import activation_type, load, suits
from ringdance.models import GhostBatchNorm2d, ghost_groups, is_usual_norm

# Tiles up to this size round about as the direct method does, so scores do not depend on them.
_LARGEST_SCORING_TILE = 4
_WIDE_WEIGHTS = 10**6
_TORCHVISION_BLOCKS = (
    "torchvision.models.resnet.BasicBlock",
    "torchvision.models.resnet.Bottleneck",
)


class WinogradConv2d(nn.Conv2d):
    """A 3 x 3 convolution that uses Winograd's method wherever that is faster."""

    pools = False
    """Whether the layer itself ends in a 2 x 2 max-pool."""
    planned_images: int | None = None
    """Picks the tile as for a batch of this size, so that a small trial uses a run's kernels."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.convolve(inputs, self.pools)

    def convolve(self, inputs: Tensor, pools: bool) -> Tensor:
        """The convolution, and with `pools` a 2 x 2 max-pool after it."""
        if _can_convolve(self, inputs):
            largest = winograd.LARGEST_TILE if self.training else _LARGEST_SCORING_TILE
            shape = winograd.shape_of(inputs, self.weight, pools)
            shape = shape._replace(images=self.planned_images or shape.images)
            tile = winograd.best_tile(shape, largest)
            if tile and load("winograd", tile):
                outputs = winograd.convolve(inputs.to(activation_type()), self.weight, tile, pools)
                return _in_torchs_layout(_with_bias(outputs, self), inputs, self.weight)
        outputs = super().forward(inputs)
        return F.max_pool2d(outputs, 2) if pools else outputs


class PointwiseConv2d(nn.Conv2d):
    """A 1 x 1 convolution through ringdance's own products of matrices."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (_can_convolve(self, inputs) and load("pointwise")):
            return super().forward(inputs)
        outputs = pointwise.convolve(inputs.to(activation_type()), self.weight)
        return _in_torchs_layout(_with_bias(outputs, self), inputs, self.weight)


class FusedNorm2d(GhostBatchNorm2d):
    """A BatchNorm that trains through one kernel, together with its activation."""

    activation: nn.Module
    """An activation that belongs to the layer itself. `use_kernels` leaves it the identity."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.normalise(inputs, self.activation)

    def normalise(
        self, inputs: Tensor, activation: nn.Module, residual: Tensor | None = None
    ) -> Tensor:
        """The norm, plus `residual`, followed by an `activation` that the kernel has."""
        fits = residual is None or (residual.shape == inputs.shape and suits(residual))
        if self.training and suits(inputs) and fits:
            groups = ghost_groups(len(inputs), self.ghost_size)
            if min(groups) * inputs[0, 0].numel() > 1 and load("norm"):
                outputs = norm.normalise(inputs, self, groups, activation, residual)
                return _in_torchs_layout(outputs, inputs)
        outputs = super().forward(inputs)
        return activation(outputs if residual is None else outputs.add_(residual))


class FusedSequential(nn.Sequential):
    """A `Sequential` that runs two layers at once wherever one kernel computes both."""

    def forward(self, inputs: Any) -> Any:
        return _run_fused(list(self), inputs)


class FusedResidualBlock(nn.Module):
    """In place of torchvision's BasicBlock or Bottleneck, with the same layers."""

    conv1: nn.Module
    bn1: nn.Module
    conv2: nn.Module
    bn2: nn.Module
    conv3: nn.Module
    bn3: nn.Module
    relu: nn.Module
    downsample: nn.Module | None

    def forward(self, inputs: Tensor) -> Tensor:
        branch = [self.conv1, self.bn1, self.relu, self.conv2, self.bn2]
        if hasattr(self, "conv3"):
            branch += [self.relu, self.conv3, self.bn3]
        last = branch.pop()
        outputs = _run_fused(branch, inputs)
        residual = inputs if self.downsample is None else self.downsample(inputs)
        if isinstance(last, FusedNorm2d) and _can_fuse(last, self.relu):
            return last.normalise(outputs, self.relu, residual)
        return self.relu(last(outputs).add_(residual))


def use_kernels(model: nn.Module) -> None:
    """Changes `model` in place. Whatever the kernels cannot take goes to torch as before."""
    for layer in list(model.modules()):
        if _is_plain_convolution(layer):
            layer.__class__ = WinogradConv2d
        elif _is_pointwise(layer):
            layer.__class__ = PointwiseConv2d
        elif is_usual_norm(layer) and vars(layer)["num_features"] % 8 == 0:
            layer.__class__ = FusedNorm2d
            layer.activation = nn.Identity()
    for container in model.modules():
        kind = type(container)
        if type(container) is nn.Sequential:
            if any(_can_fuse(*pair) for pair in itertools.pairwise(container)):
                container.__class__ = FusedSequential
        elif f"{kind.__module__}.{kind.__name__}" in _TORCHVISION_BLOCKS:
            container.__class__ = FusedResidualBlock


def suits_winograd(model: nn.Module) -> bool:
    """Whether nearly all its convolutions are 3 x 3, and wide enough to repay the transforms."""
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    layers = [layer for layer in convolutions if not nn.parameter.is_lazy(layer.weight)]
    taken = sum(layer.weight.numel() for layer in layers if _is_plain_convolution(layer))
    return taken > max(_WIDE_WEIGHTS, 0.95 * sum(layer.weight.numel() for layer in layers))


def _is_plain_convolution(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or (layer.groups, layer.padding_mode) != (1, "zeros"):
        return False
    return layer.kernel_size == (3, 3) and layer.stride == layer.padding == layer.dilation == (1, 1)


def _is_pointwise(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or (layer.groups, layer.padding) != (1, (0, 0)):
        return False
    widths = (layer.in_channels, layer.out_channels)
    fits = not any(width % pointwise.WIDTH_STEP for width in widths)
    return fits and layer.kernel_size == layer.stride == (1, 1)


def _can_convolve(layer: nn.Conv2d, inputs: Tensor) -> bool:
    has_plain_weight = layer.weight.is_cpu and layer.weight.dtype == torch.float32
    return has_plain_weight and suits(inputs) and inputs.shape[1] == layer.in_channels


def _with_bias(outputs: Tensor, layer: nn.Conv2d) -> Tensor:
    return outputs if layer.bias is None else outputs + layer.bias.to(outputs.dtype)[:, None, None]


def _is_plain_pool(layer: nn.Module) -> bool:
    return type(layer) is nn.MaxPool2d and (
        (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
        == (2, 2, 0, 1, False)
        and not layer.return_indices
    )


def _can_fuse(first: nn.Module, second: nn.Module) -> bool:
    if isinstance(first, WinogradConv2d):
        has_kernel = not first.pools and _is_plain_pool(second)
    elif isinstance(first, FusedNorm2d):
        has_kernel = type(first.activation) is nn.Identity and norm.can_fuse(second)
    else:
        return False
    return has_kernel and not _is_watched(first) and not _is_watched(second)


def _is_watched(layer: nn.Module) -> bool:
    """Whether it has hooks or a replaced `forward`, which a fused call would skip."""
    forward_hooks = layer._forward_pre_hooks or layer._forward_hooks
    backward_hooks = layer._backward_pre_hooks or layer._backward_hooks
    return bool(forward_hooks or backward_hooks) or "forward" in vars(layer)


def _run_fused(layers: list[nn.Module], values: Any) -> Any:
    """Calls `layers` in turn, and two at once where one kernel computes both."""
    waiting = layers[::-1]
    while waiting:
        layer = waiting.pop()
        if not waiting or not _can_fuse(layer, waiting[-1]):
            values = layer(values)
        elif isinstance(layer, WinogradConv2d):
            waiting.pop()
            values = layer.convolve(values, pools=True)
        else:
            assert isinstance(layer, FusedNorm2d)
            values = layer.normalise(values, activation=waiting.pop())
    return values


def _in_torchs_layout(outputs: Tensor, *operands: Tensor) -> Tensor:
    """Keeps channels-last `outputs` only where torch would, since a `view` may follow."""
    for operand in operands:
        _, channel_stride, _, column_stride = operand.stride()
        if channel_stride <= column_stride and not operand.is_contiguous():
            return outputs
    return outputs.contiguous()

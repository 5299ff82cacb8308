"""Putting the kernels into any network. Its state dict stays as it is."""

import itertools

import torch.nn.functional as F
from torch import Tensor, nn

from models.ghost_norm import GhostBatchNorm2d, ghost_groups, is_usual_norm
from ringdance.kernels import norm, winograd
from ringdance.kernels.library import load, suits

# Tiles up to this size round about as the direct method does, so scores do not depend on them.
_LARGEST_SCORING_TILE = 4
_WIDE_WEIGHTS = 10**6


class WinogradConv2d(nn.Conv2d):
    pools = False

    def forward(self, inputs: Tensor) -> Tensor:
        if suits(inputs) and suits(self.weight) and inputs.shape[1] == self.in_channels:
            largest = winograd.LARGEST_TILE if self.training else _LARGEST_SCORING_TILE
            tile = winograd.best_tile(winograd.shape_of(inputs, self.weight, self.pools), largest)
            if tile and load("winograd", tile):
                outputs = winograd.convolve(inputs, self.weight, tile, self.pools)
                return outputs if self.bias is None else outputs + self.bias[:, None, None]
        outputs = super().forward(inputs)
        return F.max_pool2d(outputs, 2) if self.pools else outputs


class FusedNorm2d(GhostBatchNorm2d):
    activation: nn.Module

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and suits(inputs):
            groups = ghost_groups(len(inputs), self.ghost_size)
            if min(groups) * inputs[0, 0].numel() > 1 and load("norm"):
                return norm.normalise(inputs, self, groups, self.activation)
        return self.activation(super().forward(inputs))


def use_kernels(model: nn.Module) -> None:
    """Changes `model` in place. Whatever the kernels cannot take goes to torch as before."""
    for layer in list(model.modules()):
        if _is_plain_convolution(layer):
            layer.__class__ = WinogradConv2d
        elif is_usual_norm(layer) and vars(layer)["num_features"] % 8 == 0:
            layer.__class__ = FusedNorm2d
            layer.activation = nn.Identity()
    for chain in list(model.modules()):
        if type(chain) is nn.Sequential:
            _fuse_neighbours(chain)
        elif type(chain).__module__ == "torchvision.models.resnet" and hasattr(chain, "downsample"):
            _fuse_block(chain)


def suits_winograd(model: nn.Module) -> bool:
    """Whether nearly all its convolutions are 3 x 3, and wide enough to repay the transforms."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    taken = sum(layer.weight.numel() for layer in layers if _is_plain_convolution(layer))
    return taken > max(_WIDE_WEIGHTS, 0.95 * sum(layer.weight.numel() for layer in layers))


def _is_plain_convolution(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or (layer.groups, layer.padding_mode) != (1, "zeros"):
        return False
    return layer.kernel_size == (3, 3) and layer.stride == layer.padding == layer.dilation == (1, 1)


def _is_plain_pool(layer: nn.Module) -> bool:
    return type(layer) is nn.MaxPool2d and (
        (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
        == (2, 2, 0, 1, False)
    )


def _fuse_block(block: nn.Module) -> None:
    """torchvision's residual blocks call one ReLU after each norm, the last time on the sum."""
    *inner, _ = (layer for name, layer in block.named_children() if name.startswith("bn"))
    if type(block.relu) is nn.ReLU and all(isinstance(layer, FusedNorm2d) for layer in inner):
        for layer in inner:
            layer.activation = block.relu
        block.relu = nn.Identity()
        block.register_forward_hook(lambda block, inputs, outputs: outputs.relu_())


def _fuse_neighbours(chain: nn.Sequential) -> None:
    for place, (first, second) in enumerate(itertools.pairwise(list(chain)), 1):
        if isinstance(first, WinogradConv2d) and _is_plain_pool(second):
            first.pools, chain[place] = True, nn.Identity()
        elif isinstance(first, FusedNorm2d) and norm.can_fuse(second):
            first.activation, chain[place] = second, nn.Identity()

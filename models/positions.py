"""Fitting the position embeddings of timm's and torchvision's ViTs to another image size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .image_sizes import ImageSize, sides

Grid = tuple[int, int]

_TABLES = ("pos_embed", "encoder.pos_embedding")


def with_resampled_positions(
    state: dict[str, Tensor], model: nn.Module, size: ImageSize, trained_size: Grid | None
) -> dict[str, Tensor]:
    """Return `state` with its table of positions (1 x tokens x width) made for `model` at `size`.

    Without a `trained_size`, the weights are taken to be for squares.
    """
    own = dict(model.named_parameters())
    key = next((key for key in _TABLES if key in own and key in state), None)
    patcher = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if key is None or patcher is None or not state[key].ndim == own[key].ndim == 3:
        return state
    table, grid = state[key], _grid(sides(size), patcher)
    extra_tokens = own[key].shape[1] - math.prod(grid)  # The class token, and any registers.
    patches = table.shape[1] - extra_tokens
    if extra_tokens < 0 or patches < 1:
        return state
    trained_grid = (math.isqrt(patches),) * 2
    if trained_size and math.prod(_grid(trained_size, patcher)) == patches:
        trained_grid = _grid(trained_size, patcher)
    if math.prod(trained_grid) != patches or trained_grid == grid:
        return state
    plane = table[:, extra_tokens:].unflatten(1, trained_grid).permute(0, 3, 1, 2).float()
    plane = F.interpolate(plane, grid, mode="bicubic", antialias=True)
    resampled = plane.flatten(2).transpose(1, 2).to(table.dtype)
    return state | {key: torch.cat([table[:, :extra_tokens], resampled], 1)}


def _grid(size: Grid, patcher: nn.Conv2d) -> Grid:
    return size[0] // patcher.stride[0], size[1] // patcher.stride[1]

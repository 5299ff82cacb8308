"""3 x 3 convolution by Winograd's method: up to 5.8 times fewer products than the direct one."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringdance.kernels.library import (
    Values,
    address,
    channels_last,
    empty_images,
    fields,
    load,
    wanted_gradients,
)
from ringdance.kernels.scratch import call_with_scratch

LARGEST_TILE = 8
# Costs in multiply-adds: of a transformed value, of a transformed weight, and of one in oneDNN.
_VALUE_COST, _WEIGHT_COST, _DIRECT_COST = 30, 40, 1.2
_BLOCK_FLOATS, _FEWEST_BLOCK_TILES = 2**19, 96


class Shape(NamedTuple):
    images: int
    height: int
    width: int
    channels: int
    filters: int
    pools: bool

    def tiles(self, tile: int) -> int:
        sides = (side - side % 2 * self.pools for side in (self.height, self.width))
        joined = 2 if self.pools and tile % 2 else 1  # Odd tiles are pooled in patches of 2 x 2.
        return self.images * math.prod(-(-side // (joined * tile)) * joined for side in sides)

    def cost(self, tile: int) -> float:
        """Of a forward pass. Backward costs about twice that, with the same proportions."""
        rows, pairs = -(-self.tiles(tile) // 8) * 8, self.channels * self.filters
        per_row = pairs + _VALUE_COST * (self.channels + self.filters)
        return (tile + 2) ** 2 * (rows * per_row + _WEIGHT_COST * pairs)


@functools.cache
def best_tile(shape: Shape, largest: int = LARGEST_TILE) -> int | None:
    """None if the direct method is cheaper. Never timed, so that each run rounds alike."""
    if shape.channels % 8 or shape.filters % 8 or not shape.tiles(2):
        return None
    tile = min(range(2, largest + 1), key=shape.cost)
    return tile if shape.cost(tile) < _DIRECT_COST * 9 * math.prod(shape[:5]) else None


@functools.cache
def _tables(tile: int) -> list[Tensor]:
    """For inputs, filters and outputs. Points spread evenly over all slopes round the least."""
    count = tile + 2
    turns = np.array([(point + 1) // 2 * (-1) ** point for point in range(count)])
    angles = np.pi / count * turns[:, None]

    def powers(terms: int) -> Any:
        return np.sin(angles) ** np.arange(terms) * np.cos(angles) ** np.arange(terms)[::-1]

    tables = (np.linalg.inv(powers(count)).T, powers(3), powers(tile))
    # Rounded, so that zeros are exact: arithmetic on denormal numbers is ten times slower.
    return [torch.from_numpy(table.round(12).astype(np.float32, order="C")) for table in tables]


class _Job(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_long, "images height width channels filters pools block threads"),
        *fields(ctypes.c_void_p, "input_table filter_table output_table"),
        *fields(Values, "input output input_grad"),
        *fields(ctypes.c_void_p, "weight weight_grad winners scratch"),
    )


def _call(function: str, shape: Shape, tile: int, *tensors: Tensor | None) -> None:
    """`tensors` are the job's, from `input` to `winners`."""
    library = load("winograd", tile)
    assert library is not None
    # A block of tiles should stay in the cache, and still pay for reading all the filters.
    fitting = _BLOCK_FLOATS // ((tile + 2) ** 2 * (shape.channels + shape.filters))
    blocks = max(1, round(shape.tiles(tile) / max(fitting, _FEWEST_BLOCK_TILES)))
    block = math.ceil(shape.tiles(tile) / blocks / 8) * 8
    pointers = (
        *map(address, _tables(tile)),
        *map(Values.of, tensors[:3]),
        *map(address, tensors[3:]),
    )
    job = _Job(*shape, block, torch.get_num_threads(), *pointers)
    call_with_scratch(library, function, job)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, shape: Shape, tile: int) -> Tensor:
        inputs, weight = channels_last(inputs), channels_last(weight)
        sides = [side // (1 + shape.pools) for side in inputs.shape[2:]]
        outputs = empty_images((shape.images, shape.filters, *sides), inputs.dtype)
        pooled = shape.images * math.prod(sides) * -(-shape.filters // 16) * 16
        winners = torch.empty(pooled, dtype=torch.int8) if shape.pools else None
        _call("forward", shape, tile, inputs, outputs, None, weight, None, winners)
        context.save_for_backward(inputs, weight, winners)
        context.plan = shape, tile
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, winners = context.saved_tensors
        input_grads, weight_grads = wanted_gradients(context, inputs, weight)
        activations = (inputs, channels_last(grads), input_grads)
        _call("backward", *context.plan, *activations, weight, weight_grads, winners)
        return input_grads, weight_grads, None, None


def shape_of(inputs: Tensor, weight: Tensor, pools: bool) -> Shape:
    images, channels, height, width = inputs.shape
    return Shape(images, height, width, channels, len(weight), pools)


def convolve(inputs: Tensor, weight: Tensor, tile: int, pools: bool = False) -> Tensor:
    """As `conv2d` with padding 1, and with `pools` then as `max_pool2d` of 2."""
    shape = shape_of(inputs, weight, pools)
    assert weight.shape[1:] == (shape.channels, 3, 3)
    return _Convolution.apply(inputs, weight, shape, tile)

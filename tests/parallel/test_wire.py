"""Rounding values for the wire."""

import pytest
import torch

from parallel import Gossip, LocalSteps, SoloGroup
from parallel.wire import BLOCK, Packet


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("bits", "levels"), [(8, 254), (16, 65534)])
def test_the_error_is_bounded_by_each_blocks_own_largest_value(dtype, bits, levels):
    torch.manual_seed(0)
    sizes = torch.tensor([[1e-20], [1.0], [1e20], [0.0]], dtype=dtype)
    blocks = torch.randn(4, BLOCK, dtype=dtype) * sizes
    blocks[1] = -blocks[1].abs()
    packet = Packet(blocks.flatten(), bits)
    packet.encode(blocks.flatten())
    found = packet.decode(torch.empty_like(blocks.flatten())).view_as(blocks)
    assert ((found - blocks).abs().amax(1) <= 1.02 * blocks.abs().amax(1) / levels).all()
    assert packet.content.nbytes == 4 * (BLOCK * bits // 8 + 4)


def test_impossible_arguments_are_refused():
    weights = [torch.zeros(3, requires_grad=True)]
    for kind in (Gossip, LocalSteps):
        with pytest.raises(ValueError, match="32, 16 or 8, not 4"):
            kind(weights, SoloGroup(), wire_bits=4)
    with pytest.raises(ValueError, match="a delay of 5 does not fit"):
        LocalSteps(weights, SoloGroup(), every=4, delay=5)

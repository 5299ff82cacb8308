"""Sending values as integers of 8 or 16 bits, with one scale for each block of them."""

import torch
from torch import Tensor

from .group import Group, Wait

BLOCK = 256
"""The number of values that share a scale."""
FULL_BITS = 32
"""Stands for the values as they are, in whatever type they have."""
_INTEGERS = {8: torch.int8, 16: torch.int16}
_SCALE_BYTES = 4


def check_bits(bits: int) -> None:
    """Raise `ValueError` unless values can be sent in so many bits."""
    if bits not in (FULL_BITS, *_INTEGERS):
        raise ValueError(f"wire_bits must be 32, 16 or 8, not {bits}")


class Packet:
    """Room for the values of `like`, a flat tensor of whole blocks. `content` is what travels.

    The error of a value is at most 1/254 of its block's largest in 8 bits, and 1/65534 in 16.
    """

    def __init__(self, like: Tensor, bits: int) -> None:
        row_bytes = _SCALE_BYTES + BLOCK * bits // 8
        self.content = like.new_zeros(len(like) // BLOCK, row_bytes, dtype=torch.uint8)
        self._scales = self.content[:, :_SCALE_BYTES].view(torch.float32)
        self._integers = self.content[:, _SCALE_BYTES:].view(_INTEGERS[bits])
        self._largest = torch.iinfo(_INTEGERS[bits]).max

    def encode(self, values: Tensor) -> None:
        """Round `values` into the packet."""
        blocks = values.view(-1, BLOCK).float()
        peaks = torch.maximum(blocks.amax(1, keepdim=True), -blocks.amin(1, keepdim=True))
        self._scales.copy_(peaks.div_(self._largest).clamp_(min=torch.finfo(torch.float32).tiny))
        self._integers.copy_((blocks / self._scales).round_())

    def decode(self, out: Tensor) -> Tensor:
        """Write the packet's values into `out`, and return it."""
        out.view(-1, BLOCK).copy_(self._integers).mul_(self._scales)
        return out


class RoundedSum:
    """A sum over the ranks whose terms travel in packets. All ranks call each method, in order.

    No library adds packets, so it has the two halves of a ring allreduce, and as much traffic.
    `start` sends each rank one slice of the term, and `relay` sends the slice's sum to all.
    """

    def __init__(self, like: Tensor, bits: int, group: Group) -> None:
        """The length of `like` is a multiple of `BLOCK` times the number of ranks."""
        self._group = group
        self._term, self._incoming = Packet(like, bits), Packet(like, bits)
        self._slice_sum = Packet(like.chunk(group.size)[0], bits)
        self._unsent = like.new_zeros(len(like) // group.size)
        self._waits: list[Wait] = []

    def start(self, term: Tensor) -> None:
        """Begin to send this rank's `term`."""
        self._term.encode(term)
        self._trade(list(self._term.content.chunk(self._group.size)))

    def relay(self, scratch: Tensor) -> None:
        """Wait for the ranks' slices, and begin to send their sum. `scratch` is like the term."""
        self.wait()
        torch.sum(self._incoming.decode(scratch).view(self._group.size, -1), 0, out=self._unsent)
        self._slice_sum.encode(self._unsent)
        self._unsent -= self._slice_sum.decode(scratch[: len(self._unsent)])
        self._trade([self._slice_sum.content] * self._group.size)

    def wait(self) -> None:
        """Wait for what is in flight."""
        while self._waits:
            self._waits.pop(0)()

    def finish(self, term: Tensor, total: Tensor) -> None:
        """Write the sum into `total`, and this rank's share of it into `term`.

        The shares add up to the sum, so that a rank knows what of its term was left out.
        """
        self.wait()
        self._incoming.decode(total)
        self._term.decode(term).chunk(self._group.size)[self._group.rank].sub_(self._unsent)

    def _trade(self, outgoing: list[Tensor]) -> None:
        rank, size = self._group.rank, self._group.size
        incoming = self._incoming.content.chunk(size)
        for turn in range(size):  # Each turn pairs the ranks off, so none waits for a busy peer.
            peer = (turn - rank) % size
            if peer == rank:
                incoming[rank].copy_(outgoing[rank])
            else:
                self._waits.append(self._group.start_swap(outgoing[peer], incoming[peer], peer))

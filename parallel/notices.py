"""Short texts between rank 0 and the others, beside the collectives and from another thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

_LONGEST_BYTES = 2048


class Notices(ABC):
    """Rank 0 hears all others, and they hear rank 0. One thread at a time may use it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.peers = [0] if rank else list(range(1, size))

    @abstractmethod
    def trade(self, own: str) -> dict[int, str]:
        """Post `own`, and return the latest text of the peers that have one. Some may be lost.

        It waits for no rank, but it may block or raise if the network fails.
        """


class StoredNotices(Notices):
    """Through a launcher's key-value store. `read` gives None for a key that is not set."""

    def __init__(
        self,
        rank: int,
        size: int,
        write: Callable[[str, str], object],
        read: Callable[[str], str | None],
    ) -> None:
        super().__init__(rank, size)
        self._write, self._read = write, read

    def trade(self, own: str) -> dict[int, str]:
        self._write(f"notice-{self.rank}", own)
        return {peer: text for peer in self.peers if (text := self._read(f"notice-{peer}"))}


class MpiNotices(Notices):
    """On a communicator of its own. The texts are short enough to need no receiver waiting."""

    def __init__(self, communicator: Any) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._communicator = communicator
        self._sending: dict[int, Any] = {}
        self._receiving: dict[int, tuple[Any, bytearray]] = {}

    def trade(self, own: str) -> dict[int, str]:
        sent, latest = own.encode()[:_LONGEST_BYTES], {}
        for peer in self.peers:
            # A frozen peer takes nothing, so do not pile messages up for it.
            if peer not in self._sending or self._sending[peer].Test():
                self._sending[peer] = self._communicator.Isend(sent, peer)
            while text := self._take(peer):
                latest[peer] = text
        return latest

    def _take(self, peer: int) -> str | None:
        if peer not in self._receiving:
            if not self._communicator.Iprobe(peer):
                return None
            room = bytearray(_LONGEST_BYTES)
            self._receiving[peer] = self._communicator.Irecv(room, peer), room
        if not self._receiving[peer][0].Test():
            return None
        return self._receiving.pop(peer)[1].rstrip(b"\0").decode(errors="replace")

"""Lines of JSON between the supervisor and its agents. A host's login scripts may print others."""

import json
import os
import select
import time
from collections.abc import Iterable
from typing import IO, Any

_PREFIX = b"ringdance-agent-1: "  # The number is the version of all that the two sides exchange.
Message = dict[str, Any]


def send_message(stream: IO[bytes], message: Message) -> None:
    """Write one message, and flush it."""
    stream.write(_PREFIX + json.dumps(message).encode() + b"\n")
    stream.flush()


def first_message(lines: Iterable[bytes]) -> Message | None:
    """Read `lines` up to the first whole message, and return it."""
    for line in lines:
        if _PREFIX in line and line.endswith(b"\n"):
            return json.loads(line.partition(_PREFIX)[2])
    return None


def await_message(descriptor: int, deadline: float) -> Message | None:
    """Read a pipe that carries one message at a time. Returns None if the pipe is closed.

    Raises `TimeoutError` once the monotonic clock has passed `deadline`.
    """
    received = b""
    while (message := first_message(received.splitlines(keepends=True))) is None:
        seconds = deadline - time.monotonic()
        if seconds <= 0 or not select.select([descriptor], [], [], seconds)[0]:
            raise TimeoutError
        more = os.read(descriptor, 2**16)
        if not more:
            return None
        received += more
    return message

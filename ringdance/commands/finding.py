"""One line of `ringdance doctor`."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A finding with a `remedy` is a problem."""

    subject: str
    state: str
    remedy: str = ""

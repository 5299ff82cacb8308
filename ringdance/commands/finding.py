"""One line of `ringdance doctor`."""

from typing import NamedTuple


class Finding(NamedTuple):
    """The `state` in which the doctor found a `subject`. One with a `remedy` is a problem."""

    subject: str
    state: str
    remedy: str = ""

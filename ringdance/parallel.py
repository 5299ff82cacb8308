"""The top-level package `parallel`, under a name that no module of a user's can hide."""

from typing import TYPE_CHECKING

from ringdance._siblings import load_sibling

if TYPE_CHECKING:
    from parallel import *  # noqa: F403
else:
    load_sibling("parallel")

"""The top-level module `utils`, under a name that no module of a user's can hide."""

from typing import TYPE_CHECKING

from ringdance._siblings import load_sibling

if TYPE_CHECKING:
    from utils import *  # noqa: F403
else:
    load_sibling("utils")

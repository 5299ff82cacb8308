"""The top-level package `models`, under a name that no module of a user's can hide."""

from typing import TYPE_CHECKING

from ringdance._siblings import load_sibling

if TYPE_CHECKING:
    from models import *  # noqa: F403
else:
    load_sibling("models")

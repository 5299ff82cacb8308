"""The errors that a caller should show without a traceback of its own."""

import contextlib
from collections.abc import Iterator

import torch


class ModelError(ValueError):
    """A mistake in a name, a size or a source of weights. The message is "cause.\\nremedy."."""


class CustomCodeError(ModelError):
    """A user's network has raised the `__cause__` of this error while it was doing `action`."""

    def __init__(self, action: str, cause: Exception) -> None:
        super().__init__(f"{action} failed: {first_line(cause)}.\nCorrect that code.")
        self.action = action


@contextlib.contextmanager
def running_custom_code(action: str) -> Iterator[None]:
    """Turn an exception of a user's code into a `CustomCodeError`. Lack of memory is passed on."""
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "can't allocate memory" in str(error):
            raise
        raise CustomCodeError(action, error) from error


def first_line(error: BaseException) -> str:
    """Return what a library said, cut to fit into the cause."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__

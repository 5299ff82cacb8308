"""Records what the program was doing when an exception was raised, for its error message."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Each completes "while ...".
PREPARING = "preparing the run"
READING_DATA = "reading the data"
PREPARING_DATA = "preparing the data and the loader's buffers"
BUILDING = "building the model"
LOADING = "loading a batch"
TRAINING = "training"
UPDATING = "updating the weights"
VALIDATING = "validating"
SAVING = "saving"
COMPILING = "compiling"
TIMING = "timing"

_NOTE_PREFIX = "This happened while "


@contextlib.contextmanager
def during(activity: str) -> Iterator[None]:
    """Note `activity` on any exception from this block. Of nested blocks, the innermost counts."""
    try:
        yield
    except Exception as error:
        if activity_of(error) is None:
            error.add_note(f"{_NOTE_PREFIX}{activity}")
        raise


def loading(batches: Iterable[T]) -> Iterator[T]:
    """Yield the same batches, and note `LOADING` on any exception raised in making one."""
    with during(LOADING):
        yield from batches


def activity_of(error: BaseException) -> str | None:
    """Return the activity that `during` has noted on `error`, or None."""
    for note in getattr(error, "__notes__", ()):
        if note.startswith(_NOTE_PREFIX):
            return note.removeprefix(_NOTE_PREFIX)
    return None

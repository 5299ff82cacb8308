"""An iterator whose next item can be made before it is asked for."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Prefetcher(Iterator[T]):
    """Gives the same items as `items`, and raises the same errors at the same places."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._ready: list[T] = []
        self._error: Exception | None = None

    def prefetch(self) -> None:
        """Makes the next item now, unless that is done already."""
        if self._ready or self._error:
            return
        try:
            self._ready.append(next(self._items))
        except Exception as error:  # StopIteration too. The step that is under way must end first.
            self._error = error

    def __next__(self) -> T:
        if self._error:
            raise self._error
        if self._ready:
            return self._ready.pop()
        return next(self._items)

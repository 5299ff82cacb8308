"""Importing large libraries quickly, in a process that is ringdance's own."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_imports(module: str) -> Iterator[None]:
    """Keep the garbage collector off what a block that first imports `module` creates.

    torch makes very many objects that live until the end. Searching them again and again, during
    the import and at the exit, takes a third of a short run's time. No object that exists after
    the block is ever searched again, so it must come before any model or data is loaded.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

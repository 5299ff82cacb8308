"""Keeps programs working that were written for an earlier release. New code never uses it.

`names.py` has the tables. An old path gives the very same module as the new one, so classes are
identical and a patch of either reaches both. `adapters.py` has the few old calls whose arguments
have changed.
"""

import functools
import operator
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from ringdance._compat.names import ADAPTED_METHODS, MOVED, RENAMED, RENAMED_ATTRIBUTES
from ringdance._siblings import alias_spec


def _add_old_names(module: ModuleType) -> None:
    renamed = RENAMED[module.__name__]

    def find(name: str) -> object:
        if name not in renamed:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        if ":" in renamed[name]:
            return pkgutil.resolve_name(renamed[name])
        return getattr(module, renamed[name])

    vars(module)["__getattr__"] = find
    for owner, old, new in RENAMED_ATTRIBUTES.get(module.__name__, ()):
        setattr(getattr(module, owner), old, _attribute_at(new))
    for owner, old, adapter in ADAPTED_METHODS.get(module.__name__, ()):
        setattr(getattr(module, owner), old, _AdaptedMethod(adapter))


def _attribute_at(path: str) -> property:
    """An attribute that reads and sets another, which may be of a part, as in `loggers.console`."""
    *parts, last = path.split(".")

    def set_it(owner: object, value: object) -> None:
        setattr(functools.reduce(getattr, parts, owner), last, value)

    return property(operator.attrgetter(path), set_it)


class _AdaptedMethod:
    """A function of `adapters.py` as a method. That file is imported only when one is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> object:
        function = pkgutil.resolve_name(f"{__name__}.adapters:{self._name}")
        return function.__get__(instance, owner)


class _FileWithOldNames(SourceFileLoader):
    """Loads a module as usual, and then lets it answer to its old names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class _OnlyOldNames:
    """Loads a module whose file is gone, and whose names are all elsewhere."""

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)


class _OldNamesFinder:
    """A finder for Python's import system that serves the modules in the tables."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED:
            return alias_spec(name, MOVED[name])
        if name not in RENAMED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _OnlyOldNames())  # type: ignore[arg-type]
        spec.loader = _FileWithOldNames(name, spec.origin)
        return spec


def keep_old_names() -> None:
    """Install the finder. It must come before Python's own, which would load the files again."""
    if not any(isinstance(finder, _OldNamesFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OldNamesFinder())

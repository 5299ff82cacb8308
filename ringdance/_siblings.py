"""Keeps the top-level `utils`, `models` and `parallel` apart from a user's modules of those names.

ringdance loads its three from their files, as `ringdance.utils` and so on. The plain names stay
free for the user's own. Where a plain name does lead to ringdance's file, it gives the very same
module, so that each class exists once.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent
_FILES = {
    "utils": ROOT / "utils.py",
    "models": ROOT / "models" / "__init__.py",
    "parallel": ROOT / "parallel" / "__init__.py",
}


class AliasLoader:
    """A loader for Python's import system that gives the module `target` under another name."""

    def __init__(self, target: str) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python. The module that it makes is only a placeholder."""

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in sys.modules afterwards.
        sys.modules[module.__name__] = importlib.import_module(self._target)


def alias_spec(name: str, target: str) -> ModuleSpec:
    """Describe a module `name` that is the module `target`."""
    return ModuleSpec(name, AliasLoader(target))  # type: ignore[arg-type]


def load_sibling(name: str) -> None:
    """Make `ringdance.<name>` the top-level module `name` that was installed with ringdance."""
    own_name = f"ringdance.{name}"
    imported = sys.modules.get(name)
    if imported and _is_ours(name, getattr(imported, "__file__", None)):
        sys.modules[own_name] = imported
        return
    spec = importlib.util.spec_from_file_location(own_name, _FILES[name])
    assert spec and spec.loader
    sys.modules[own_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[own_name])


def _is_ours(name: str, file: str | None) -> bool:
    return file is not None and Path(file).resolve() == _FILES[name].resolve()


class _SiblingFinder:
    """A finder for Python's import system that leads both names of a sibling to one module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _FILES:
            return self._find_top_level(name)
        package, _, module = name.rpartition(".")
        if package.removeprefix("ringdance.") in _FILES and package in sys.modules:
            loaded_as = sys.modules[package].__name__
            if loaded_as != package:
                return alias_spec(name, f"{loaded_as}.{module}")
        return None

    def _find_top_level(self, name: str) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        found = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if found is None or not _is_ours(name, found.origin):
            return None
        # Python prefers an installed package to a user's folder that has no __init__.py.
        for entry in sys.path:
            folder = Path(entry).resolve()
            if folder == ROOT:
                break
            if any((folder / name).rglob("*.py")):
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(folder / name)]
                return spec
        return alias_spec(name, f"ringdance.{name}")


def share_siblings() -> None:
    """Install the finder. It must come before Python's own, which would load the files again."""
    if not any(isinstance(finder, _SiblingFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SiblingFinder())

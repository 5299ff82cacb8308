"""Importing a user's modules, which happens only when the user names them.

A checkpoint may name any `module:name`. Such a name is followed only within `allowing`, and only if
the user gave that very name, or its module as a plugin.
"""

import contextlib
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ringdance._siblings import ROOT
from ringdance.utils import UserError, did_you_mean, printable

_MODULE = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_allowed: list[str] = []
"""The modules and the `module:name` references that the user has named."""


def is_reference(name: str) -> bool:
    """Whether `name` has the form `module:name`. `timm:NAME` is a network of timm's instead."""
    return bool(re.fullmatch(rf"{_MODULE}:[^\W\d]\w*", name)) and not name.startswith("timm:")


def is_allowed(name: str) -> bool:
    """Whether `name` is a `module:name` that the user has asked for."""
    return is_reference(name) and (name in _allowed or name.partition(":")[0] in _allowed)


@contextlib.contextmanager
def allowing(plugins: Iterable[str] = (), names: Iterable[str] = ()) -> Iterator[None]:
    """Import the `plugins`, and the module of each `module:name` among the parts' `names`."""
    references = [name for name in names if is_reference(name)]
    count_before = len(_allowed)
    try:
        for module in plugins:
            import_users_module(module)
            _allowed.append(module)
        for reference in references:
            resolve(reference)
            _allowed.append(reference)
        yield
    finally:
        del _allowed[count_before:]


def resolve(reference: str) -> Any:
    """Import the module of `module:name`, and return what it has under that name."""
    module_name, _, name = reference.partition(":")
    module = import_users_module(module_name)
    if not hasattr(module, name):
        place = printable(getattr(module, "__file__", None) or module_name)
        known = [each for each in vars(module) if not each.startswith("_")]
        raise UserError(
            f"{place} has no {name}.{did_you_mean(name, known)}\n"
            "After the colon, name a function or a class of that module."
        )
    return getattr(module, name)


def instantiated(part: Any, description: str) -> Any:
    """Return `part`, or if it is a class, an instance that is made without arguments."""
    if not inspect.isclass(part):
        return part
    try:
        return part()
    except Exception as error:
        raise users_code_failed(f"Making {description} without arguments", error) from error


def import_users_module(name: str) -> ModuleType:
    """Import a module from the working folder or from Python's path."""
    if not re.fullmatch(_MODULE, name) or name.endswith(".py"):
        raise UserError(
            f"{printable(name)} is not the name of a module.\n"
            "Write it as in an import statement: mine for mine.py, or lab.mine for lab/mine.py."
        )
    _search_working_folder()
    try:
        return importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:
        lacking = error.name if isinstance(error, ModuleNotFoundError) else None
        if lacking and f"{name}.".startswith(f"{lacking}."):
            raise UserError(
                f"There is no module {name} in {printable(os.getcwd())} or on Python's path.\n"
                "Start in the folder that holds it, or add that folder to PYTHONPATH."
            ) from error
        raise users_code_failed(f"Importing {name}", error) from error


def _search_working_folder() -> None:
    """It stays on the path, since the module may import more later, and so may the workers."""
    folder = os.getcwd()
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    # The command ringdance-train has imported ringdance's main.py, which would hide a user's.
    main_file = getattr(sys.modules.get("main"), "__file__", None)
    is_ours = main_file and Path(main_file).resolve().parent == ROOT
    has_own = os.path.exists("main.py") or os.path.isdir("main")
    if is_ours and has_own and Path(folder).resolve() != ROOT:
        del sys.modules["main"]


def users_code_failed(action: str, error: BaseException) -> UserError:
    """Describe an exception from a user's code, with the part of its traceback that is theirs."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_telling(frame)]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return UserError(f"{action} failed:\n{''.join(lines)}Correct that code, and start again.")


def _is_telling(frame: traceback.FrameSummary) -> bool:
    """Whether a frame is more than the way by which ringdance, Python or torch calls the code."""
    folders = (ROOT / "ringdance", ROOT / "models", Path(importlib.__file__).parent)
    if frame.filename.startswith(("<frozen", *(f"{folder}{os.sep}" for folder in folders))):
        return False
    return not frame.filename.endswith((contextlib.__file__, "torch/nn/modules/module.py"))

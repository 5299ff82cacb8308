"""A table of one kind of part, by name."""

import contextlib
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from ringdance.registry import plugins
from ringdance.registry.optimizer_spec import OptimizerSpec
from ringdance.utils import UserError, did_you_mean, printable

Part = TypeVar("Part")


def object_name(part: object) -> str:
    """The name under which a run stores a part that was given as an object, such as `<Net>`."""
    if isinstance(part, OptimizerSpec):
        part = part.build
    if isinstance(part, functools.partial):
        part = part.func
    named: Any = part if inspect.isclass(part) or inspect.isroutine(part) else type(part)
    return f"<{named.__name__.strip('<>')}>"


def is_object_name(name: str) -> bool:
    """Whether `name` stands for an object that a program gave, which no import can give again."""
    return name.startswith("<") and name.endswith(">")


def is_users_name(name: str) -> bool:
    """Whether `name` is that of an object or a `module:name`, and so is no registered name."""
    return is_object_name(name) or plugins.is_reference(name)


class Registry(Generic[Part]):
    """Finds the parts of one `kind`, which users choose by `flag`, or in Python by `keyword`.

    A name is a registered one, or a `module:name` that the user has asked for.
    """

    def __init__(self, kind: str, flag: str, keyword: str) -> None:
        self.kind, self.flag, self.keyword = kind, flag, keyword
        self._parts: dict[str, Part | str] = {}

    def register(self, name: str, part: Part | str) -> None:
        """Add a part, or replace a user's earlier one. Text is a `module:name` to import later."""
        self.check_name(name)
        self._parts[name] = part

    def check_name(self, name: str) -> None:
        """Raise a `UserError` unless `name` suits flags, file names and logs alike."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
            raise UserError(
                f"A {self.kind} cannot be registered as {name!r}.\n"
                "Begin the name with a letter, and use only letters, digits, dots, _ and -."
            )

    @contextlib.contextmanager
    def holding(self, name: str, part: Part) -> Iterator[str]:
        """Know `part` by `name` within this block alone."""
        before = self._parts.get(name)
        self._parts[name] = part
        try:
            yield name
        finally:
            if before is None:
                del self._parts[name]
            else:
                self._parts[name] = before

    def names(self) -> list[str]:
        """The registered names, in the order of their registration."""
        return [name for name in self._parts if not is_object_name(name)]

    def __contains__(self, name: str) -> bool:
        return name in self._parts or plugins.is_allowed(name)

    def get(self, name: str) -> Part:
        """The part of that name. Raises a `UserError` that says how to supply a missing one."""
        if name in self._parts:
            part = self._parts[name]
            if isinstance(part, str):
                return pkgutil.resolve_name(part)
            return part
        if plugins.is_allowed(name):
            return plugins.resolve(name)
        raise self.missing(name)

    def missing(self, name: str) -> UserError:
        """The error for a name that this table does not know."""
        shown = printable(name)
        if is_object_name(name):
            return UserError(
                f"The run's {self.kind} {shown} was given as an object, and a checkpoint holds no "
                f"code.\nGive it again: as {self.keyword}= in Python, or as {self.flag} "
                "module:name on the command line."
            )
        if plugins.is_reference(name):
            module = shown.partition(":")[0]
            return UserError(
                f"The run's {self.kind} is {shown}, and loading a checkpoint never imports code."
                f"\nIf you trust that module, add --plugin {module} (in Python, plugin={module!r})."
            )
        choices = "module:name"
        if self.names():
            choices = f"{', '.join(self.names())} or module:name"
        return UserError(
            f"There is no {self.kind} {shown}.{did_you_mean(name, self.names())}\n"
            f"{self.flag} takes {choices}. If a module of yours registers it, add --plugin MODULE."
        )

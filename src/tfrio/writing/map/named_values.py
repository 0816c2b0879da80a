"""Finds the module-level and class-level variables that some functions name.

Given `make`, this finds `SCALE` and `helper` in its module, `OFFSET` in `config`, and whatever
`helper` names in turn:

    def make(item):
        return helper(item) * SCALE + config.OFFSET

An attribute counts if its name appears anywhere in the code found, so this may find too much. In
an installed library it finds only public settings, and in the standard library nothing.
"""

from __future__ import annotations

import dis
import enum
import functools
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, dict)
LARGEST_SEARCHED = 1000  # a container with more members is data, and not a table of functions


class Variable(NamedTuple):
    """Where a value is kept."""

    module: str
    owner: str  # the qualified name of a class, or "" for the module itself
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def look_up(module: object, qualified_name: str) -> Any:
    """What a dotted name means in a module; None if nothing."""
    for name in filter(None, qualified_name.split(".")):
        module = getattr(module, name, None)
    return module


def _is_importable(module: str) -> bool:
    return module != "__main__" and getattr(sys.modules.get(module), "__spec__", None) is not None


def is_pickled_by_name(value: FunctionType | type) -> bool:
    """Whether a worker imports this, instead of being sent a copy."""
    module = value.__module__
    return _is_importable(module) and look_up(sys.modules[module], value.__qualname__) is value


def _file_of(module: str) -> str:
    # Not `getattr` on the module, whose `__getattr__` may import something or warn.
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def _is_ignored(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and module != "__main__":
        # The user's own `code.py` or `parser.py` may hide a standard module.
        file = _file_of(package)
        return not file.endswith(".py") or file.startswith(os.path.dirname(os.__file__))
    return package == "tfrio"


def is_users(module: str) -> bool:
    """Whether a module is the user's own code, as opposed to an installed library."""
    file = _file_of(module)
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not _is_ignored(module)


def _is_setting(value: object) -> bool:
    if type(value) in _CONTAINERS:
        members = _members(value)
        return members is not None and all(type(member) in _SCALARS for member in members)
    return type(value) in _SCALARS


def _members(container: Any) -> list[object] | None:
    if len(container) > LARGEST_SEARCHED:
        return None
    return list(container.values() if isinstance(container, dict) else container)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Names(NamedTuple):
    read: frozenset[str]  # globals
    attributes: frozenset[str]
    assigned: frozenset[str]  # globals and attributes
    imported: frozenset[str]


@functools.lru_cache(4096)
def _names(code: CodeType) -> _Names:
    steps = [(step.opname, step.argval) for step in _instructions(code)]
    named = [(operation, name) for operation, name in steps if isinstance(name, str)]

    def of(*operations: str) -> frozenset[str]:
        return frozenset(name for operation, name in named if operation in operations)

    return _Names(
        of("LOAD_GLOBAL", "LOAD_NAME"),
        # Constants too, for `getattr(config, "SCALE")`.
        of("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST"),
        of("STORE_GLOBAL", "STORE_ATTR"),
        of("IMPORT_NAME"),
    )


class NamedValues:
    """The search, from the functions, classes and modules that a pickle holds.

    Attributes:
        values: The variables found, with their values now.
        assigned: Names that the code found assigns to itself, as it would to a cache.
        versions: The names that each class found has, since deleting one uncovers a base's.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.values: dict[Variable, object] = {}
        self.assigned: set[str] = set()
        self.versions: dict[Hashable, object] = {}
        self._attributes: set[str] = set()
        self._owners: list[tuple[ModuleType | type, set[str]]] = []  # and the names looked at
        self._seen: dict[int, object] = {}
        self._unvisited: list[object] = []
        for root in roots:
            if isinstance(root, FunctionType) and not is_pickled_by_name(root):
                self._visit_function(root, is_copied=True)
            else:
                self._unvisited.append(root)
        while self._unvisited:
            while self._unvisited:
                self._visit(self._unvisited.pop())
            for owner, done in self._owners:
                self._visit_attributes(owner, done)

    def _visit(self, value: Any) -> None:
        kind = type(value)  # and not `isinstance`, which a lazy proxy would answer by loading
        if kind in _SCALARS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is FunctionType:
            self._visit_function(value, is_copied=False)
        elif issubclass(kind, ModuleType):
            self._owners.append((value, set()))
        elif issubclass(kind, type):
            self._visit_class(value)
        else:
            self._unvisited += _parts(value)

    def _visit_class(self, cls: type) -> None:
        self._owners.append((cls, set()))
        if is_users(str(cls.__module__)):
            self._unvisited += cls.__mro__
            self._unvisited += [v for name, v in vars(cls).items() if name.startswith("__")]
            public = {name for name in vars(cls) if not name.startswith("__")}
            self.versions["class", cls.__module__, cls.__qualname__] = public
            # A base class in a library calls these, as PyTorch calls `forward`.
            if not all(is_users(base.__module__) for base in cls.__mro__[:-1]):
                self._attributes |= {name for name in public if callable(vars(cls)[name])}

    def _visit_function(self, function: FunctionType, is_copied: bool) -> None:
        """A function that `is_copied` takes its globals with it."""
        scope = function.__globals__
        module = str(scope.get("__name__"))
        self._unvisited.append(vars(function).get("__wrapped__"))
        if _is_ignored(module):
            return
        names, own = _names(function.__code__), is_users(module)
        self.assigned |= names.assigned
        for name in names.read & scope.keys():
            value = scope[name]
            if own or (type(value) is FunctionType and value.__globals__ is scope):
                self._unvisited.append(value)
            if not is_copied and (own or (name.isupper() and _is_public_setting(name, value))):
                self._add(Variable(module, "", name), value)
        if own:
            self._attributes |= names.attributes
            self._unvisited += [closure(function), function.__defaults__, function.__kwdefaults__]
            for name in names.imported:
                relative = f"{scope.get('__package__')}.{name}".rstrip(".")
                candidates = name, name.partition(".")[0], relative
                self._unvisited += map(sys.modules.get, candidates)

    def _visit_attributes(self, owner: ModuleType | type, done: set[str]) -> None:
        scope = vars(owner)
        if isinstance(owner, type):
            module, path = str(owner.__module__), owner.__qualname__
        else:
            module, path = str(scope.get("__name__")), ""
        if _is_ignored(module):
            return
        own = is_users(module)
        is_settable = not isinstance(owner, type) or (
            is_pickled_by_name(owner) and not issubclass(owner, enum.Enum)
        )
        for name in (self._attributes & scope.keys()) - done:
            done.add(name)
            value = scope[name]
            if own or not path:
                self._unvisited.append(value)
            if is_settable and (own or _is_public_setting(name, value)):
                self._add(Variable(module, path, name), value)

    def _add(self, variable: Variable, value: object) -> None:
        if _is_importable(variable.module) and not variable.name.startswith("__"):
            self.values[variable] = value


def _is_public_setting(name: str, value: object) -> bool:
    return not name.startswith("_") and _is_setting(value)


def closure(function: FunctionType) -> list[object]:
    """The values that a function has captured."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return values


def _parts(value: Any) -> list[object]:
    """The objects through which a value may lead to more code."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        return [kind, *(_members(value) or ())]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is property:
        return [value.fget]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is functools.cached_property:
        return [value.func]
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return [kind]
    return [kind, attributes if is_users(str(kind.__module__)) else attributes.get("__wrapped__")]

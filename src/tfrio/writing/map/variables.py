"""Copy a function to another process, with every variable that it can reach by name.

cloudpickle copies the globals of a script's functions, but sends a module's functions by name, and
a worker that imports the module would miss `net.load_state_dict(...)`. So the variables that the
user's code names follow the function in the same pickle, and the worker assigns them.

The search stops at installed libraries. Their objects are copied, but of their own variables only
plain settings are, such as `PIL.Image.MAX_IMAGE_PIXELS`.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import gc
import importlib
import inspect
import io
import marshal
import mmap
import operator
import os
import pickle
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from tfrio.errors import TfrioError
from tfrio.system import is_instance

_SCALARS = (type(None), bool, int, float, str, bytes)
# These hold nothing that another process needs, so a worker gets new ones.
_PER_PROCESS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
_CACHED: Any = type(functools.cache(abs))
_METHODS = (FunctionType, staticmethod, classmethod, property, _CACHED)


# A label, an owner (a module's name, a class, a function or a closure's cell), a name and a value.
Variable = tuple[str, Any, str, Any]


class CannotCopyError(TfrioError, TypeError):
    """Something that a function uses cannot be pickled."""


def _file_of(module: str) -> str:
    # Not `getattr` on the module, whose `__getattr__` may import something or warn.
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def _is_ignored(module: str) -> bool:
    """Return whether a module is tfrio's or Python's. A user's `code.py` may hide the latter."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and module != "__main__":
        file = _file_of(package)
        return not file.endswith(".py") or file.startswith(os.path.dirname(os.__file__))
    return package == "tfrio"


def is_users(module: str, package: str | None = None) -> bool:
    """Return whether a module is the user's own: not installed, or part of `package`."""
    is_installed = "site-packages" in (file := _file_of(module)) or "dist-packages" in file
    return not _is_ignored(module) and (not is_installed or module.partition(".")[0] == package)


def _is_importable(module: str) -> bool:
    return module != "__main__" and getattr(sys.modules.get(module), "__spec__", None) is not None


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals, attributes and imports that code names, and its strings, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant


def _globals_in(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}
    return names.union(*(_globals_in(c) for c in code.co_consts if isinstance(c, CodeType)))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class _Search:
    """Finds variables, from the functions, classes and modules that a pickler meets."""

    def __init__(self, package: str | None) -> None:
        self._package = package
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._owners: list[Any] = []  # modules, classes and functions whose attributes may be named
        self._taken: set[str] = set()
        self._found: list[Variable] = []
        self.caches: list[object] = []

    def is_users(self, module: object) -> bool:
        """Return whether a module is the user's own, or in their function's package."""
        return is_users(str(module), self._package)

    def visit(self, value: Any, address: object = None) -> None:
        """Look into code. `address` pickles as the worker's own `value`, if that does not."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind, address = type(value), value if address is None else address
        if issubclass(kind, ModuleType):
            name = str(vars(value).get("__name__"))
            if _is_importable(name) and sys.modules[name] is value and not _is_ignored(name):
                self._owners.append(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        else:
            if kind is FunctionType:
                self._visit_function(value, address)
            elif kind is _CACHED and self.is_users(value.__module__):
                self.caches.append(address)
            if callable(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
                self.visit(wrapped, _Call(getattr, address, "__wrapped__"))

    def _visit_class(self, cls: type) -> None:
        if not self.is_users(cls.__module__):
            return
        for base in cls.__mro__[1:]:
            self.visit(base)
        # Python calls the special methods, and a library's base class may call any, as `forward`.
        has_library_base = not all(self.is_users(base.__module__) for base in cls.__mro__[:-1])
        for name, member in vars(cls).items():
            if type(member) is FunctionType and (has_library_base or name.startswith("__")):
                self.visit(member)
        if _is_importable(cls.__module__) and "<" not in cls.__qualname__:
            self._owners += [] if issubclass(cls, enum.Enum) else [cls]

    def _visit_function(self, function: Any, address: object) -> None:
        scope = function.__globals__
        module = str(scope.get("__name__"))
        if not self.is_users(module):
            return
        names = set(_names_in(function.__code__))
        self._names |= names
        for name in names:
            self._follow(scope.get(name))
            for imported in name, f"{scope.get('__package__')}.{name}":
                if imported in sys.modules and self.is_users(imported):
                    self.visit(sys.modules[imported])
        # cloudpickle copies lambdas, inner functions and a script's functions by itself.
        if "<" in function.__qualname__ or not _is_importable(module):
            return
        for name in sorted(_globals_in(function.__code__) & scope.keys()):
            self._add(f"{module}.{name}", module, name, scope[name])
        if function.__code__.co_filename.startswith("<"):  # generated, as for a dataclass
            return
        label = f"{module}.{function.__qualname__}"
        for name in "__defaults__", "__kwdefaults__":
            if defaults := getattr(function, name):
                self._found.append((f"a default of {label}", address, name, defaults))
        for index, name in enumerate(function.__code__.co_freevars):
            cell = _Call(operator.getitem, _Call(getattr, address, "__closure__"), index)
            with contextlib.suppress(ValueError):  # not assigned yet
                value = function.__closure__[index].cell_contents
                self._found.append((f"{name} in {label}", cell, "cell_contents", value))
        self._owners += [function] if address is function else []

    def _follow(self, value: object) -> None:
        """Reach a library's settings through the name of its module, or of a function of it."""
        if type(value) is FunctionType and not self.is_users(value.__module__):
            value = sys.modules.get(value.__module__)
        if issubclass(type(value), ModuleType):
            self.visit(value)

    def _add(self, label: str, owner: object, name: str, value: object) -> None:
        if label not in self._taken and not name.startswith("__"):
            self._taken.add(label)
            self._found.append((label, owner, name, value))

    def take(self) -> list[Variable]:
        """Return the variables that have been found since the last call."""
        progress = None
        while progress != (progress := (len(self._owners), len(self._names))):
            for owner in self._owners:
                self._search(owner)
        found, self._found = self._found, []
        return found

    def _search(self, owner: Any) -> None:
        is_module = isinstance(owner, ModuleType)
        prefix = owner.__name__ if is_module else f"{owner.__module__}.{owner.__qualname__}"
        is_library = is_module and not self.is_users(prefix)
        for name, value in list(vars(owner).items()):
            is_named, is_scalar = name in self._names, type(value) in _SCALARS
            if is_named:
                self._follow(value)
            if is_library:
                is_sent = is_scalar and not name.startswith("_") and (is_named or name.isupper())
            elif is_module:
                is_sent = is_named or is_scalar  # a setting's name may be computed
            else:
                is_sent = is_named and (type(value) in _METHODS or not hasattr(value, "__get__"))
                if is_named and isinstance(value, functools.cached_property):
                    self.visit(value.func)
            if is_sent:
                self._add(f"{prefix}.{name}", prefix if is_module else owner, name, value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Shows the search what it meets. With no file, it only tries whether a value pickles."""

    def __init__(self, search: _Search, file: io.BytesIO | None = None) -> None:
        super().__init__(file or io.BytesIO(), protocol=5)
        self._search, self._is_trial = search, file is None
        self.generators: set[int] = set()  # the `id` of each random one that it has met
        self.per_process: dict[type, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if callable(value) or isinstance(value, ModuleType):
            self._search.visit(value)
        self._search.visit(type(value))
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in self.per_process:
            return self.per_process[type(value)], ()
        if type(value) is _CACHED and (reduced := self._reduce_cached(value)):
            return reduced
        if is_generator(value):
            return self._reduce_generator(value)
        return _remapped(value) or super().reducer_override(value)

    def _reduce_generator(self, value: Any) -> Any:
        """Reduce a random generator to a new one, since its copies would all draw alike."""
        # The ones behind `random.seed` and `np.random.seed` become the worker's own.
        for name, attribute in ("random", "_inst"), ("numpy.random.mtrand", "_rand"):
            if value is getattr(sys.modules.get(name), attribute, None):
                return getattr, (sys.modules[name], attribute)
        self.generators.add(id(value))
        if is_instance(value, "torch", "Generator"):
            return _torch_generator, (type(value), value.device)
        if is_instance(value, "numpy.random", "Generator", "RandomState"):
            return type(value), (value._bit_generator,)
        return type(value), ()

    def _reduce_cached(self, cached: Any) -> Any:
        """Reduce a user's cached function to a new one, with those results that can be copied."""
        module, name, function = cached.__module__, cached.__qualname__, cached.__wrapped__
        if _is_importable(module) and "<" not in name:
            if not self._search.is_users(module):
                return None
            find = operator.attrgetter(f"{name}.__wrapped__")
            with contextlib.suppress(AttributeError):  # under a property, so its code is copied
                find(sys.modules[module])
                function = _Call(find, sys.modules[module])
        results, parameters = [], cached.cache_parameters()
        # Python offers no other way to a cache's keys: each is one argument, or a tuple of them.
        tables = (t for t in gc.get_referents(cached) if type(t) is dict and t is not vars(cached))
        for key in () if self._is_trial or parameters["typed"] else list(next(tables, ())):
            arguments = key if type(key) is tuple else (key,)
            if object not in map(type, arguments):  # which marks keywords
                with contextlib.suppress(Exception):  # a connection, which each worker opens anew
                    _Pickler(self._search).dump(pair := (arguments, cached(*arguments)))
                    results.append(pair)
        return _cached, (function, parameters, results)


def _cached(function: Any, parameters: dict[str, Any], pairs: list[Any]) -> object:
    results = dict(pairs)

    def first_call(*arguments: Any, **keywords: Any) -> object:
        if not keywords and arguments in results:
            return results[arguments]
        result = function(*arguments, **keywords)
        if is_generator(result):  # whose copy is seeded afresh
            _Pickler(_Search(None), file := io.BytesIO()).dump(result)
            return pickle.loads(file.getvalue())
        return result

    return functools.update_wrapper(functools.lru_cache(**parameters)(first_call), function)


def is_generator(value: object) -> bool:
    """Return whether this is a random generator."""
    return (
        isinstance(value, random.Random)
        or is_instance(value, "numpy.random", "Generator", "RandomState", "BitGenerator")
        or is_instance(value, "torch", "Generator")
    )


def _torch_generator(kind: Any, device: object) -> object:
    generator = kind(device)
    generator.seed()
    return generator


def _remapped(array: Any) -> Any:
    """Reduce a view of a memory-mapped file to its place in the file."""
    whole = array
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not array.size:
        return None
    if not (whole.filename and os.path.isfile(whole.filename)):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    file = _Call(np.memmap, whole.filename, np.uint8, "r" if whole.mode == "r" else "r+")
    return np.ndarray, (array.shape, array.dtype, file, offset, array.strides)


def dumps(value: object, function: Any, items: Iterable[object]) -> bytes:
    """Pickle a value, and then the variables that its code and that of some items reach."""
    # The function's package counts as the user's own, even if it is installed.
    while isinstance(function, functools.partial):
        function = function.func
    search = _Search(str(getattr(function, "__module__", "")).partition(".")[0])
    generators: set[int] = set()
    for item in items:
        scout = _Pickler(search)
        with contextlib.suppress(Exception):  # sending the items will say what is wrong
            scout.dump(item)
        if generators & scout.generators:
            raise TfrioError(
                "the items share a random generator, whose copies in worker processes would all "
                "draw the same numbers. Give fn a parameter named rng, or pass workers=1"
            )
        generators |= scout.generators
    file = io.BytesIO()
    pickler = _Pickler(search, file)  # one memo, so that two names for one object remain so

    def dump(what: object, label: str) -> None:
        try:
            pickler.dump(what)
        except Exception as error:
            raise CannotCopyError(
                f"{label} cannot be copied to worker processes: {error}. Create that object in "
                "a function under functools.cache, or pass executor='thread' or workers=1"
            ) from error

    dump(value, "the function, or something that it uses,")
    pickler.per_process = _PER_PROCESS  # a lock that a closure holds is meant to be shared
    while variables := search.take():
        for variable in variables:
            dump(variable, variable[0])
    dump(search.caches[:], "a cached function")
    return file.getvalue()


def loads(data: bytes) -> tuple[Any, list[Variable], list[Any]]:
    """Return the value, the variables, and the cached functions that its code reaches."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value, variables = unpickler.load(), []
    while isinstance(entry := unpickler.load(), tuple):
        label, owner, name, content = entry
        with contextlib.suppress(ImportError):  # if the work does use it, the work will say so
            owner = importlib.import_module(owner) if isinstance(owner, str) else owner
            variables.append((label, owner, name, content))
    return value, variables, entry

"""Detect when a function changes its copy of the caller's state, which no other worker would see.

Containers, arrays, iterators and the user's own objects are watched. A library's objects are not,
since they keep caches of their own.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfrio._core import framing
from tfrio.errors import TfrioError
from tfrio.system import is_instance
from tfrio.writing.map.variables import Variable, is_generator, is_users

_MEMBERS = 1000  # of a larger container, only so many are looked into
_CONTAINERS = (dict, list, set, collections.deque, bytearray)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)


class Watch:
    """Remembers the state that some functions reach."""

    def __init__(self, functions: Iterable[object], variables: Iterable[Variable]) -> None:
        self._seen: dict[int, object] = {}
        self._tests: list[tuple[str, Callable[[], bool]]] = []  # each is true while nothing changed
        self._due = 0.0
        for label, owner, name, _ in variables:
            self._add_variable(label, functools.partial(getattr, owner, name))
        for function in functions:
            self._add("its own state", function)

    def check(self) -> None:
        """Raise if anything has changed. Large state is checked less often, to bound the cost."""
        if (started := time.perf_counter()) < self._due:
            return
        count = len(self._tests)
        for label, test in self._tests:
            with contextlib.suppress(Exception):
                if test():
                    continue
            raise TfrioError(
                f"the function changed {label}, but each worker process has its own copy, so the "
                "records would depend on which worker made them. Pass workers=1. For a cache, use "
                "functools.cache; for random numbers, give the function a parameter named rng"
            )
        if len(self._tests) == count:  # or something new has been set up, and is checked next time
            self._due = started + 20 * (time.perf_counter() - started)

    def _add_variable(self, label: str, get: Callable[[], object]) -> None:
        old = get()

        def is_unchanged() -> bool:
            nonlocal old
            new = get()
            if new is not old and (old is None or old is False) and not is_generator(new):
                old = new  # set up on first use, as a connection is
                self._add(label, new)
            return new is old or (type(new) is type(old) and bool(new == old))

        self._tests.append((label, is_unchanged))
        self._add(label, old)

    def _add(self, label: str, value: Any) -> None:
        if isinstance(value, str | bytes | int | float) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        members: Iterable[object] = ()
        if isinstance(value, _CONTAINERS):
            copy = dict(value) if isinstance(value, dict) else value.copy()
            self._tests.append((label, functools.partial(_is_unchanged, value, copy)))
            members = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            members = value
        elif isinstance(value, np.ndarray | Iterator) or is_instance(
            value, "numpy.random", "SeedSequence"
        ):
            with contextlib.suppress(Exception):
                digest = _digest(value)
                self._tests.append((label, lambda: _digest(value) == digest))
        elif isinstance(value, functools.partial):
            members = value.func, value.args, *value.keywords.values()
        elif isinstance(value, _METHODS):
            members = value.__self__, getattr(value, "__func__", None)
        elif isinstance(value, types.FunctionType):
            self._add_function(label, value)
        elif not isinstance(value, types.ModuleType):
            self._add_object(value)
        for member in itertools.islice(members, _MEMBERS):
            self._add(label, member)

    def _add_function(self, label: str, function: Any) -> None:
        scope = function.__globals__
        if scope is getattr(sys.modules.get(scope.get("__name__")), "__dict__", None):
            return  # it was imported, and what it reaches is among the variables
        for name in [name for name in scope if not name.startswith("__")]:
            self._add_variable(repr(name), functools.partial(scope.get, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._add_variable(repr(name), functools.partial(getattr, cell, "cell_contents"))
        self._add(label, (function.__defaults__, function.__kwdefaults__))

    def _add_object(self, value: Any) -> None:
        cls = value if isinstance(value, type) else type(value)
        is_namespace = cls.__name__ in ("SimpleNamespace", "Namespace")
        if not (is_namespace or is_users(str(cls.__module__))):
            return
        # A library's base class keeps private caches, and switches such as PyTorch's `training`.
        is_plain = all(is_users(str(base.__module__)) for base in cls.__mro__[:-1])
        attributes = getattr(value, "__dict__", {})
        for name, member in list(attributes.items()):
            is_internal = name.startswith("_") or isinstance(member, bool)
            if not name.startswith(("__", "_abc")) and (is_plain or not is_internal):
                self._add_variable(
                    f"{cls.__name__}.{name}", functools.partial(attributes.get, name)
                )
            elif isinstance(member, types.FunctionType):
                self._add(cls.__name__, member)
        self._add(cls.__name__, cls)


def _is_unchanged(container: Any, copy: Any) -> bool:
    if isinstance(container, collections.defaultdict) and len(container) > len(copy):
        default = container.default_factory()  # type: ignore[misc]
        # Reading a missing key adds it.
        return all(container[key] is copy[key] for key in copy) and all(
            container[key] == default for key in container.keys() - copy.keys()
        )
    return bool(container == copy)


def _digest(value: Any) -> object:
    if not isinstance(value, np.ndarray):
        return pickle.dumps(value)
    if not value.flags.writeable or isinstance(value.base, np.memmap):  # which workers share
        return None
    return framing.crc32c(np.frombuffer(value.ravel("K"), np.uint8))
